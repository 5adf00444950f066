"""How long faults take to pass, and what a large or distant Redis costs.

    python -m benchmarks.faults [PART...]

The model has no layers, except in `audio`. By default every part runs.
"""

import json
import signal
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import kombu.pools
import numpy as np
import psutil
import redis
from celery import chord

from encoderq import Client, keys
from encoderq.presence import live_workers
from encoderq_ops.processes import free_port
from tests.support.celery_side import Theirs, message, push, state
from tests.support.models import MINILM, source, write_tiny_model
from tests.support.proxy import Proxy
from tests.support.replicated import OneAddressSite, SentinelSite
from tests.support.site import Site, eventually, frozen, http_get
from tests.support.speech import RATE, SENTENCES, file_of, spoken

Figures = dict[str, Any]
MB = 1 << 20
_FILL_CANCELS = """
for i = 1, 100000 do redis.call('XADD', KEYS[1], '*', 'id', redis.sha1hex(ARGV[1] .. i)) end
"""
_NEXT_STEP = {"task": "theirs.echo", "args": [], "kwargs": {}, "options": {}}


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return round(time.perf_counter() - start, 3)


def failover(folder: Path, model: Path) -> Figures:
    """From a replica's promotion until a client has an answer that went through it."""

    def entries_added(site: Any) -> int:
        with suppress(redis.ConnectionError):
            return site.on(site.server).xinfo_stream(site.stream())["entries-added"]
        return entries_added(site)

    def until_answered(site: Any, move: Callable[[], None]) -> float:
        def is_answered() -> bool:
            site.client.embed("a", timeout=60)
            return entries_added(site) > before

        site.client.embed("a")
        move()
        before = entries_added(site)
        return seconds(lambda: eventually(is_answered))

    figures = {}
    with OneAddressSite(_inside(folder, "address"), model) as site:
        site.start_worker()
        figures["FAILOVER, s"] = [until_answered(site, site.fail_over) for _ in range(3)]
    with SentinelSite(_inside(folder, "sentinel"), model) as site:
        site.start_worker()
        figures["SENTINEL FAILOVER, s"] = [until_answered(site, site.fail_over) for _ in range(3)]
        figures["kill -9, s"] = [until_answered(site, site.kill_primary) for _ in range(3)]
    return figures


def silence(folder: Path, model: Path) -> Figures:
    """From when all open connections go silent."""

    def chain() -> None:
        push(site, message(kwargs={"texts": "a"}, workflow={"chain": [_NEXT_STEP]}))
        eventually(lambda: site.redis.rpop("celery"))

    with Site(folder, model) as site, Proxy(site.server.port) as proxy, Theirs(site) as theirs:
        worker, client = site.start_worker("--redis", proxy.url), Client(proxy.url)
        uses = {
            "a client's call, s": lambda: client.embed("a"),
            "a chain, s": chain,
            "ping, s": lambda: eventually(lambda: theirs.app.control.ping(timeout=0.3, limit=1)),
        }
        figures = {}
        for name, use in {**uses, "SIGTERM, s": worker.stop}.items():
            for each in uses.values():
                each()
            proxy.mute()
            figures[name] = seconds(use)
    kombu.pools.reset()
    return figures


def takeover(folder: Path, model: Path) -> Figures:
    """From kill -9 of a worker until another has answered what it held."""
    times = []
    with Site(folder, model) as site:
        for _ in range(5):
            site.redis.delete("test:launched")
            doomed = site.start_worker(faulty=True)
            held = site.send(texts="hold")
            site.wait_until_launched("hold")
            with site.new_worker():
                doomed.stop(signal.SIGKILL)
                times.append(seconds(lambda name=held: site.reply(name)))
    return {"s": times}


def full(folder: Path, _model: Path) -> Figures:
    """13 MB of bulk requests under a limit of 32 MB, for all-MiniLM-L6-v2's width."""
    with Site(folder, source(MINILM), "--maxmemory", "32mb") as site:
        texts = [
            f"the text with the number {number} is about as long as this" for number in range(64)
        ]
        site.send_many(3700, "bulk", texts=texts, reply_to="unread")
        queued = site.redis.info("memory")["used_memory"]
        for _ in range(2):
            site.start_worker()
        replies, inbox = -1, keys.REPLIES + "unread"
        while replies != (replies := site.redis.llen(inbox)):
            time.sleep(5)
        memory = site.redis.info("memory")
        for worker in site.workers:
            worker.stop(signal.SIGKILL)
    return {
        "queued, MB": round(queued / MB, 1),
        "replies": replies,
        "used, of the limit": round(memory["used_memory"] / (32 * MB), 3),
        "peak, of the limit": round(memory["used_memory_peak"] / (32 * MB), 3),
    }


def delayed(folder: Path, model: Path) -> Figures:
    """Live tasks beside 50,000 delayed ones, while an unrelated job is cancelled every 2 s."""

    def live_task() -> None:
        push(site, task := message(kwargs={"texts": "a"}))
        state(site, task["headers"]["id"])

    with Site(folder, model) as site:
        site.start_worker()
        eta = {"eta": (datetime.now(UTC) + timedelta(days=1)).isoformat()}
        for _ in range(50):
            push(
                site,
                *(message(None, {"texts": "a", "job": "kept"}, headers=eta) for _ in range(1000)),
            )
        eventually(lambda: site.depth().delayed == 50_000)
        alone, beside = [seconds(live_task) for _ in range(50)], []
        for _ in range(5):
            site.client.cancel_job("unrelated")
            end = time.monotonic() + 2
            while time.monotonic() < end:
                beside.append(seconds(live_task))
    return {"slowest with no cancels, s": max(alone), "slowest with them, s": max(beside)}


def cancels(folder: Path, model: Path) -> Figures:
    """A worker's start with no cancels stored, and with a million."""

    def start() -> Figures:
        port = free_port()
        worker = site.new_worker("--metrics-port", port)
        worker.start()
        ready_s = seconds(lambda: eventually(lambda: http_get(port, "/ready")[0] == 200))
        answer_s = seconds(lambda: site.ask(texts="a"))
        resident = psutil.Process(worker.process.pid).memory_info().rss
        worker.stop()
        return {"ready, s": ready_s, "then an answer, s": answer_s, "MB": round(resident / MB)}

    with Site(folder, model) as site:
        bare = start()
        for number in range(10):
            site.redis.eval(_FILL_CANCELS, 1, keys.CANCELS, f"{number}:")
        return {"none": bare, "a million": start()}


def workflows(folder: Path, model: Path) -> Figures:
    """Our tasks a second, until every next step is in its queue, beside Redis and 20 ms away.

    All are queued before the worker sees any. The first figure of each is a new worker's.
    """

    def rate(worker: Any, kind: str, count: int) -> int:
        with frozen(worker):
            if kind == "chord":
                chord([theirs.embed("a") for _ in range(count)], theirs.task("echo")).delay()
            for _ in range(steps := count if kind == "chains" else 0):
                (theirs.embed("a") | theirs.task("echo")).delay()
        taken_s = seconds(lambda: eventually(lambda: site.redis.llen("celery") == (steps or 1)))
        site.wait_until_drained()
        site.redis.delete("celery")
        return round(count / taken_s)

    figures = {}
    with Site(folder, model) as site, Proxy(site.server.port, 0.02) as far, Theirs(site) as theirs:
        theirs.app.backend.on_task_call = lambda *_: None  # nobody reads the results
        for kind, count in product(("chains", "chord"), (300, 3000)):
            for where, url in (("loopback", site.url), ("20 ms", far.url)):
                with site.new_worker("--redis", url) as worker:
                    time.sleep(1)
                    figures[f"{kind} {count}, {where}"] = [
                        rate(worker, kind, count) for _ in range(3)
                    ]
    kombu.pools.reset()
    return figures


def audio(folder: Path, _model: Path) -> Figures:
    """Live work alone, and beside 30 minutes of bulk audio for whisper-tiny."""
    speech = np.concatenate([spoken(sentence) for sentence in SENTENCES])
    clip, long = (
        file_of(speech[: 5 * RATE]),
        file_of(np.resize(speech, 1799 * RATE), "flac", "flac"),
    )
    others = ("--model", source(MINILM), "--model", source("google-t5/t5-small"))
    texts = [" ".join(SENTENCES)] * 16
    with Site(folder, source("openai/whisper-tiny")) as site:
        site.start_worker(*others)
        client = site.client
        uses = {
            "a 5 s clip": lambda: client.transcribe(clip),
            "16 texts for MiniLM": lambda: client.embed(texts, model="all-MiniLM-L6-v2"),
            "a summary by T5": lambda: client.generate(f"summarize: {texts[0]}", model="t5-small"),
        }

        def measure(use: Callable[[], object]) -> list[float]:
            times = [time.sleep(0.3) or seconds(use) for _ in range(7)]
            return [statistics.median(times), max(times)]

        figures: Figures = {}
        for name, use in uses.items():
            use()
            alone = measure(use)
            # On a GPU, one file would be over too soon.
            bulk = [
                client.submit("transcribe", audio=long, lane="bulk") for _ in range(_files(site))
            ]
            time.sleep(5)
            figures[f"{name}, median and slowest s"] = {"alone": alone, "beside": measure(use)}
            figures[f"{name}, bulk files still open"] = sum(site.depth("bulk")[:2])
            client.cancel(*(each.id for each in bulk))
            site.wait_until_drained()
    return figures


def _files(site: Site) -> int:
    (beat,) = live_workers(site.redis).values()
    return 1 if beat["reports"][site.model]["backend"] == "cpu" else 40


def _inside(folder: Path, name: str) -> Path:
    (folder / name).mkdir()
    return folder / name


PARTS = {
    part.__name__: part
    for part in (failover, silence, takeover, full, delayed, cancels, workflows, audio)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        with TemporaryDirectory() as temporary:
            nothing = write_tiny_model(Path(temporary, "nothing"), layers=0)
            figures = PARTS[name](Path(temporary), nothing)
        sys.stdout.write(f"{name}: {json.dumps(figures)}\n")
        sys.stdout.flush()
