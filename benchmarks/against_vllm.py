"""Puts the same loads on a running worker or on a running vLLM server, and prints their figures.

    python -m benchmarks.against_vllm LONG.jsonl SHORT.jsonl URL MEASUREMENT...

URL is a Redis with one worker, or vLLM's http:// address. The measurements are abstracts,
sentences, idle and mixed for an embedder, and rerank for a reranker from `random_qwen3.py`. Both
systems must cut texts at `--max-tokens`. docs/performance.md has their flags.
"""

import argparse
import base64
import json
import multiprocessing
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from benchmarks.random_qwen3 import TEMPLATE
from encoderq import Client
from encoderq_ops.reading.reader import read_texts
from encoderq_worker.models.chat import ChatTemplate

_WARM_UP_S = 1.5
_ARRIVAL_THREADS = 128


class Encoderq:
    def __init__(self) -> None:
        self._client = Client(given.url)

    def embed(self, texts: list[str], is_live: bool) -> int:
        """Gives the number of tokens."""
        return sum(self._client.embed(texts, lane="live" if is_live else "bulk").tokens)

    def rerank(self, query: str, texts: list[str]) -> None:
        self._client.rerank(query, texts, lane="bulk")


class Vllm:
    def __init__(self) -> None:
        self._local, self._template = threading.local(), ChatTemplate(TEMPLATE)

    def embed(self, texts: list[str], is_live: bool) -> int:
        options = {"encoding_format": "base64", "priority": int(not is_live)}
        reply = self._post("/v1/embeddings", input=texts, **options)
        np.stack([np.frombuffer(base64.b64decode(x["embedding"]), "f") for x in reply["data"]])
        return int(reply["usage"]["prompt_tokens"])

    def rerank(self, query: str, texts: list[str]) -> None:
        """The template is filled in here, which spares the server that work."""
        self._post("/classify", input=[self._template.render([query, text]) for text in texts])

    def _post(self, path: str, **fields: Any) -> Any:
        if not hasattr(self._local, "connection"):
            self._local.connection = HTTPConnection(urlsplit(given.url).netloc, timeout=30)
        body = json.dumps(fields | {"truncate_prompt_tokens": given.max_tokens}).encode()
        self._local.connection.request("POST", path, body, {"Content-Type": "application/json"})
        reply = self._local.connection.getresponse()
        if reply.status != 200:
            raise RuntimeError(reply.read())
        return json.load(reply)


@cache
def system() -> Encoderq | Vllm:
    return Vllm() if given.url.startswith("http") else Encoderq()


class Load(NamedTuple):
    """Requests of `size` texts: `threads` at a time in each process, or else `rate` a second."""

    name: str
    size: int
    processes: int = 1
    threads: int = 1
    rate: float = 0

    def send(self, due: float) -> tuple[float, float, int]:
        """When a request ended, how long it took, and its tokens."""
        texts, tokens = random.sample(long if self.name in _LONG else short, self.size), 0
        if self.name == "rerank":
            # No two queries are alike, or vLLM's cache would hold whole answers.
            system().rerank(f"{random.choice(short)} {random.getrandbits(16)}", texts)  # noqa: S311
        else:
            tokens = system().embed(texts, self.size == 1)
        return time.time(), time.time() - due, tokens


_LONG = ("abstracts", "bulk", "rerank")


def produce(load: Load, end: float) -> list[tuple[float, float, int]]:
    def one_after_another(_: int) -> list[tuple[float, float, int]]:
        return [load.send(now) for now in _until(end, time.time)]

    def next_arrival() -> float:
        nonlocal due
        due += random.expovariate(load.rate)
        time.sleep(max(due - time.time(), 0))
        return due

    system()
    due = time.time()
    with ThreadPoolExecutor(_ARRIVAL_THREADS) as threads:
        if load.rate:
            sent = [threads.submit(load.send, at) for at in _until(end, next_arrival)]
            return [each.result() for each in sent]
        return [x for each in threads.map(one_after_another, range(load.threads)) for x in each]


def _until(end: float, clock: Callable[[], float]) -> Iterator[float]:
    while (now := clock()) < end:
        yield now


def measure(*loads: Load) -> None:
    """Rates are those between the warm-up and the last request's start, so no drain counts."""
    start = time.time() + _WARM_UP_S
    end = start + given.seconds
    with multiprocessing.get_context("fork").Pool(sum(x.processes for x in loads)) as pool:
        runs = [pool.starmap_async(produce, [(x, end)] * x.processes, 1) for x in loads]
        for load, run in zip(loads, runs, strict=True):
            rows = np.array(sorted(row for rows in run.get() for row in rows))
            latencies_ms = 1000 * rows[rows[:, 0] - rows[:, 1] > start, 1]
            ends, _, tokens = rows[(rows[:, 0] > start) & (rows[:, 0] < end)].T
            figures = {
                "texts_per_s": load.size * len(ends) / given.seconds,
                "tokens_per_s": tokens.sum() / given.seconds,
                "p50_ms": np.percentile(latencies_ms, 50),
                "p99_ms": np.percentile(latencies_ms, 99),
            }
            rounded = {name: round(float(value), 2) for name, value in figures.items()}
            sys.stdout.write(json.dumps({"name": load.name, **rounded}) + "\n")
            sys.stdout.flush()


MEASUREMENTS = {
    "abstracts": [Load("abstracts", 64, processes=4, threads=2)],
    "sentences": [Load("sentences", 64, processes=4, threads=12)],
    "idle": [Load("idle", 1)],
    "mixed": [Load("live", 1, rate=200), Load("bulk", 64, processes=4, threads=2)],
    "rerank": [Load("rerank", 100, processes=4, threads=2)],
}

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("long", type=Path)
parser.add_argument("short", type=Path)
parser.add_argument("url")
parser.add_argument("measurements", nargs="+", choices=MEASUREMENTS)
parser.add_argument("--max-tokens", type=int, default=512)
parser.add_argument("--seconds", type=float, default=5.0, help="for each measurement")
given = parser.parse_args()
long, short = read_texts(given.long), read_texts(given.short)
for name in given.measurements:
    measure(*MEASUREMENTS[name])
