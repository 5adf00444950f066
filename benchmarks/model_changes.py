"""Adds and removes a model again and again, while a worker of its own serves another under load.

    python -m benchmarks.model_changes SERVED ADDED TEXTS.jsonl [--times 20] [FLAG_OF_WORKER...]

The served model has bulk work and 100 live queries a second. The added one gets requests all the
time, which wait while it is away. A request that fails ends the run with its error.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil

from encoderq import Client, keys
from encoderq.connection import connect
from encoderq.presence import live_workers
from encoderq_ops.processes import LocalWorker, PrivateRedis
from encoderq_ops.reading.reader import read_texts

QUERY_EVERY_S, SETTLE_S = 0.01, 4.0

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("served")
parser.add_argument("added")
parser.add_argument("texts", type=Path)
parser.add_argument("--times", type=int, default=20)
parser.add_argument("--texts-per-request", type=int, default=64)
given, flags = parser.parse_known_args()
served, texts, over = keys.served_name(given.served), read_texts(given.texts), threading.Event()


def keep_sending(client: Client, model: str, size: int, window: int) -> int:
    source, handles, answered = cycle(texts), deque(), 0
    while not over.is_set() or handles:
        while len(handles) < window and not over.is_set():
            some = [*islice(source, size)]
            handles.append(client.submit("embed", texts=some, model=model, lane="bulk"))
        answered += len(handles.popleft().get().tokens) == size
    return answered


def keep_asking(client: Client, seconds: list[float]) -> None:
    """A query's time counts from when it was due, so that a stall cannot hide."""

    def ask(due: float) -> None:
        client.embed("what is the capital of France?", model=served)
        seconds.append(time.monotonic() - due)

    with ThreadPoolExecutor(64) as threads:
        due, asked = time.monotonic(), []
        while not over.wait(max((due := due + QUERY_EVERY_S) - time.monotonic(), 0)):
            asked.append(threads.submit(ask, due))
    for each in asked:
        each.result()


def measure(when: str, worker: LocalWorker, seconds: list[float]) -> None:
    engine = psutil.Process(worker.process.pid)
    processes = [engine, *engine.children(recursive=True)]
    with connect(worker.url) as redis:
        device_bytes = live_workers(redis)[worker.name]["reports"][served]["memory_bytes"]
    p50, p99, most = (round(x, 1) for x in 1000 * np.percentile(seconds, [50, 99, 100]))
    figures = {
        "when": when,
        "device_mib": device_bytes >> 20,
        "host_mib": sum(each.memory_full_info().pss for each in processes) >> 20,
        "threads": sum(each.num_threads() for each in processes),
        "queries": len(seconds),
        "p50_ms": p50,
        "p99_ms": p99,
        "max_ms": most,
    }
    sys.stdout.write(json.dumps(figures) + "\n")
    sys.stdout.flush()
    seconds.clear()


def change(url: str, *words: str) -> None:
    command = [sys.executable, "-m", "encoderq_ops", "models", *words, "--redis", url]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


flags = ["--model", given.served, "--allow-model", given.added, *flags]
with (
    tempfile.TemporaryDirectory() as folder,
    PrivateRedis(Path(folder)) as server,
    LocalWorker(server.url, Path(folder, "worker.log"), *flags) as worker,
    Client(server.url) as client,
    ThreadPoolExecutor() as threads,
):
    latencies_s: list[float] = []
    loads = [
        threads.submit(keep_sending, client, served, given.texts_per_request, 8),
        threads.submit(keep_sending, client, "added", 1, 2),
        threads.submit(keep_asking, client, latencies_s),
    ]
    try:
        time.sleep(SETTLE_S)
        measure("before", worker, latencies_s)
        for number in range(1, given.times + 1):
            change(server.url, "add", f"added={given.added}")
            change(server.url, "remove", "added")
            if number in (1, given.times // 2, given.times):
                during = latencies_s.copy()
                time.sleep(SETTLE_S)
                measure(f"after {number}", worker, during)
                latencies_s.clear()
        over.set()
        change(server.url, "add", f"added={given.added}")
    except BaseException:
        over.set()
        sys.stderr.write(worker.log.read_text()[-4000:])
        server.stop()  # which ends the waits for replies
        raise
    answered = [load.result() for load in loads]
    sys.stdout.write(json.dumps({"answered": answered[0], "by_the_added": answered[1]}) + "\n")
