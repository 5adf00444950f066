"""Reranking with a causal model, with and without the shared prefix, end to end.

    python -m benchmarks.shared_prefix MODEL SHORT.jsonl

Each request has a query, an instruction and 100 of the texts. Two workers, each on a Redis of its
own, take turns. Any other flags go to both.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from encoderq import Client
from encoderq.keys import LANES, Lane
from encoderq_ops.processes import LocalWorker, PrivateRedis
from encoderq_ops.reading.reader import read_texts

INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
TEXTS_A_REQUEST = 100
FLAGS = ("--no-share-prefixes", "--share-prefixes")


def scores(client: Client, number: int, lane: Lane) -> list[float]:
    first = number * TEXTS_A_REQUEST
    query, *chosen = (texts[(first + n) % len(texts)] for n in range(1 + TEXTS_A_REQUEST))
    result = client.rerank(query, chosen, prompt=INSTRUCTION, lane=lane, timeout=600)
    return [each.score for each in sorted(result.ranking, key=lambda each: each.index)]


def pairs_per_s(client: Client, lane: Lane, threads: int) -> float:
    start, numbers = time.perf_counter(), count()

    def send(_: int) -> None:
        while time.perf_counter() - start < given.seconds:
            scores(client, next(numbers), lane)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(send, range(threads)))
    return next(numbers) * TEXTS_A_REQUEST / (time.perf_counter() - start)


parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("model")
parser.add_argument("short", type=Path)
parser.add_argument("--seconds", type=float, default=3.0, help="for each turn")
parser.add_argument("--turns", type=int, default=3)
parser.add_argument("--open", type=int, default=8, help="bulk requests at once; live has one")
given, worker_flags = parser.parse_known_args()
texts = read_texts(given.short)

with ExitStack() as stack:
    clients = []
    for flag in FLAGS:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        url = stack.enter_context(PrivateRedis(folder)).url
        flags = "--model", given.model, flag, *worker_flags
        stack.enter_context(LocalWorker(url, folder / "worker.log", *flags))
        clients.append(stack.enter_context(Client(url)))
    whole, shared = (scores(client, 0, "bulk") for client in clients)
    gap = max(abs(a - b) for a, b in zip(whole, shared, strict=True))
    sys.stdout.write(f"The scores differ by at most {gap:.2g}\n")
    for lane in LANES:
        threads = given.open if lane == "bulk" else 1
        turns = [[pairs_per_s(each, lane, threads) for each in clients] for _ in range(given.turns)]
        before, after = map(statistics.median, zip(*turns, strict=True))
        sys.stdout.write(f"{lane}: {before:,.1f} to {after:,.1f} pairs/s, {after / before:.2f}\n")
