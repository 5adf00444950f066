"""How tenants share the running workers that serve MODEL.

    python -m benchmarks.tenants overtake MODEL LONG.jsonl [--backlog 100000] [--lane bulk]
    python -m benchmarks.tenants weights MODEL LONG.jsonl --short SHORT.jsonl
    python -m benchmarks.tenants speed MODEL TEXTS.jsonl [--tenants 1000] [--busy 10]

overtake  The latency of one short text after another, behind another tenant's backlog.
weights   The tokens of a tenant of weight 3 over those of one of weight 1, when one has long texts
          and the other short ones, and the other way round. One process reads each tenant's
          replies, and on a GPU it keeps up with the short texts' only with few `--dimensions`.
speed     Texts a second, when `busy` of the tenants keep requests open. 0 is the default tenant.

It deletes the queues and the settings of its own tenants, whose names begin with `bench-`.
"""

import argparse
import json
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import count, cycle, islice
from pathlib import Path

import msgpack
import numpy as np

from encoderq import Client, keys, queues, tenants
from encoderq.connection import connect
from encoderq.redis_url import default_url
from encoderq_ops.reading.reader import read_texts

WARM_UP_SHARE = 0.2


def report(**figures: object) -> None:
    sys.stdout.write(json.dumps(figures) + "\n")


class Producer:
    """Speaks the native protocol. All of its replies come to one list."""

    def __init__(self, given: argparse.Namespace) -> None:
        self.given, self.redis = given, connect(default_url())
        self.name, self.numbers = os.urandom(8).hex(), count()

    def send(self, requests: list[tuple[str, list[str]]]) -> None:
        writes, model = self.redis.pipeline(), self.given.model
        for tenant, texts in requests:
            request = {"id": f"{tenant} {self.name}-{next(self.numbers)}", "task": "embed"}
            request |= {"texts": texts, "reply_to": self.name, "job": self.name}
            if self.given.dimensions:
                request["dimensions"] = self.given.dimensions
            stream = keys.requests(model, self.given.lane, tenant)
            writes.xadd(stream, {"request": msgpack.packb(request)})
        if named := {tenant for tenant, _ in requests} - {keys.DEFAULT_TENANT}:
            writes.sadd(keys.tenants(model), *named)
        writes.execute()

    def receive(self) -> list[tuple[str, list[int]]]:
        """Each reply's tenant, and its texts' tokens."""
        popped = self.redis.blmpop(1, 1, keys.REPLIES + self.name, direction="LEFT", count=1000)
        replies = map(msgpack.unpackb, popped[1] if popped else [])
        return [(x["id"].partition(" ")[0], x["result"]["tokens"]) for x in replies]

    def close(self, tenant_names: list[str]) -> None:
        """Leave the workers with nothing to do."""
        model, named = self.given.model, set(tenant_names) - {keys.DEFAULT_TENANT}
        self.redis.xadd(keys.CANCELS, {"job": self.name})
        for tenant in named:
            self.redis.delete(keys.requests(model, self.given.lane, tenant))
        time.sleep(1)
        self.redis.delete(keys.REPLIES + self.name)


def keep_busy(given: argparse.Namespace, loads: dict[str, tuple[list[str], int, int]]) -> Counter:
    """By tenant, `loads` has its texts, how many a request, and how many requests are open."""
    producer, done, start = Producer(given), Counter(), time.monotonic()
    sources = {tenant: cycle(texts) for tenant, (texts, _, _) in loads.items()}
    due = [tenant for tenant, (_, _, window) in loads.items() for _ in range(window)]
    while (now := time.monotonic() - start) < (1 + WARM_UP_SHARE) * given.seconds:
        producer.send([(x, [*islice(sources[x], loads[x][1])]) for x in due])
        due = []
        for tenant, tokens in producer.receive():
            due.append(tenant)
            if now >= WARM_UP_SHARE * given.seconds:
                done[tenant] += sum(tokens)
                done["texts"] += len(tokens)
    producer.close([])
    return done


def wait_until_idle(given: argparse.Namespace) -> None:
    redis = connect(default_url())
    while any(map(any, queues.depths(redis, [given.model]).values())):
        time.sleep(0.1)


def overtake(given: argparse.Namespace, texts: list[str]) -> None:
    producer, source, chance = Producer(given), cycle(texts), np.random.default_rng(0)
    stream = keys.requests(given.model, given.lane, "bench-backlog")
    client, seconds, least = Client(model=given.model, tenant="bench-query"), [], sys.maxsize
    end = None
    while end is None or time.monotonic() < end:
        # With room for what is answered meanwhile.
        while (depth := producer.redis.xlen(stream)) < 1.1 * given.backlog:
            producer.send([("bench-backlog", [x]) for x in islice(source, 1000)])
            producer.redis.delete(keys.REPLIES + producer.name)
        time.sleep(chance.uniform(0, 0.01))
        start = time.monotonic()
        client.embed("what is the capital of France?", lane=given.lane)
        seconds.append(time.monotonic() - start)
        end, least = end or start + given.seconds, min(least, depth, producer.redis.xlen(stream))
    producer.close(["bench-backlog"])
    p50, p99, most = (round(x, 1) for x in 1000 * np.percentile(seconds, [50, 99, 100]))
    report(
        lane=given.lane, backlog=least, queries=len(seconds), p50_ms=p50, p99_ms=p99, max_ms=most
    )


def weights(given: argparse.Namespace, texts: list[str]) -> None:
    redis, size = connect(default_url()), given.texts_per_request
    loads = {"bench-long": (texts, size, given.window)}
    loads["bench-short"] = read_texts(given.short), 16 * size, given.window
    for heavy, light in (loads, reversed(loads)):
        tenants.configure(redis, heavy, 3, None)
        with ProcessPoolExecutor(2) as pool:
            each = [{name: load} for name, load in loads.items()]
            done = sum(pool.map(keep_busy, [given] * 2, each), Counter())
        redis.hdel(keys.TENANT_WEIGHTS, heavy)
        wait_until_idle(given)
        total = round((done[heavy] + done[light]) / given.seconds)
        report(weight_3=heavy, ratio=round(done[heavy] / done[light], 3), tokens_per_s=total)


def speed(given: argparse.Namespace, texts: list[str]) -> None:
    names = [f"bench-{number}" for number in range(given.tenants)] or [keys.DEFAULT_TENANT]
    producer = Producer(given)
    producer.send([(name, texts[:1]) for name in names])
    wait_until_idle(given)
    busy = names[: given.busy]
    load = texts, given.texts_per_request, max(given.window // len(busy), 1)
    with ProcessPoolExecutor(given.producers) as pool:
        loads = [dict.fromkeys(busy, load)] * given.producers
        done = sum(pool.map(keep_busy, [given] * given.producers, loads), Counter())
    wait_until_idle(given)
    producer.close(names)
    report(tenants=given.tenants, busy=len(busy), texts_per_s=round(done["texts"] / given.seconds))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    trials = {trial.__name__: trial for trial in (overtake, weights, speed)}
    parser.add_argument("trial", choices=trials)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path)
    parser.add_argument("--short", type=Path)
    parser.add_argument("--lane", choices=keys.LANES, default="bulk")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--backlog", type=int, default=100_000)
    parser.add_argument("--tenants", type=int, default=1)
    parser.add_argument("--busy", type=int, default=10)
    parser.add_argument("--producers", type=int, default=4)
    parser.add_argument("--texts-per-request", type=int, default=1)
    parser.add_argument("--window", type=int, default=2000, help="open requests of a producer")
    parser.add_argument("--dimensions", type=int, help="of the vectors in the replies")
    given = parser.parse_args()
    trials[given.trial](given, read_texts(given.texts))


if __name__ == "__main__":
    main()
