"""Puts a load on /v1/embeddings of a running gateway or vLLM server, and prints its figures.

    python -m benchmarks.http_load LONG.jsonl SHORT.jsonl URL MEASUREMENT...

The bodies are encoded beforehand and the client is a bare socket, so that it is not what is
measured. Each answer must be a 200. docs/performance.md has both servers' flags.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import re
import sys
import time
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import psutil
import uvloop

from encoderq_ops.reading.reader import read_texts

_WARM_UP_S = 1.5
_BODIES = 400
_LENGTH = re.compile(rb"(?i)content-length: (\d+)")
_TOKENS = re.compile(rb'"prompt_tokens":(\d+)')


class Load(NamedTuple):
    """Requests of `size` texts, one at a time on each of `connections`."""

    size: int
    connections: int
    is_long: bool = False


LOADS = {
    "abstracts": Load(64, 64, is_long=True),
    "sentences": Load(64, 64),
    "singles": Load(1, 1024),
    "idle": Load(1, 1),
}


def requests(load: Load) -> list[bytes]:
    options = {"encoding_format": "base64", "truncate_prompt_tokens": given.max_tokens}
    texts, made = long if load.is_long else short, []
    for _ in range(_BODIES):
        body = json.dumps({"input": random.sample(texts, load.size), **options}).encode()
        head = f"POST /v1/embeddings HTTP/1.1\r\nHost: {address.netloc}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        made.append(head.encode() + body)
    return made


async def converse(bodies: Any, end: float, rows: list[tuple[float, float, int]]) -> None:
    """Adds, for each request, when it ended, how long it took, and its tokens."""
    reader, writer = await asyncio.open_connection(address.hostname, address.port, limit=1 << 22)
    while (start := time.time()) < end:
        writer.write(next(bodies))
        head = await reader.readuntil(b"\r\n\r\n")
        answer = await reader.readexactly(int(_LENGTH.findall(head)[0]))
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(answer)
        tokens = _TOKENS.findall(answer[-300:]) or _TOKENS.findall(answer)
        rows.append((now := time.time(), now - start, int(tokens[0])))
    writer.close()


def produce(load: Load, connections: int, start: float, end: float) -> np.ndarray[Any, Any]:
    async def run() -> None:
        await asyncio.sleep(start - _WARM_UP_S - time.time())
        await asyncio.gather(*(converse(bodies, end, rows) for _ in range(connections)))

    bodies, rows = cycle(requests(load)), list[tuple[float, float, int]]()
    uvloop.run(run())
    return np.array(rows).reshape(-1, 3)


def measure(name: str) -> dict[str, Any]:
    """Rates are those between the warm-up and the last request's start, so no drain counts."""
    load, start = LOADS[name], time.time() + 0.5 + _WARM_UP_S
    connections = load.connections if name == "idle" else given.connections or load.connections
    processes, end = min(given.processes, connections), start + given.seconds
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        work = [(load, connections // processes, start, end)] * processes
        run, megabytes = pool.starmap_async(produce, work, 1), []
        while given.pid and not run.ready():
            run.wait(given.seconds / 8)
            megabytes.append(psutil.Process(given.pid).memory_info().rss >> 20)
        rows = np.concatenate(run.get())
    _, latencies_s, tokens = rows[(rows[:, 0] > start) & (rows[:, 0] < end)].T
    figures = {
        "requests": len(rows),
        "texts_per_s": load.size * len(tokens) / given.seconds,
        "tokens_per_s": tokens.sum() / given.seconds,
        "p50_ms": 1000 * np.percentile(latencies_s, 50),
        "p99_ms": 1000 * np.percentile(latencies_s, 99),
    }
    rounded = {key: round(float(value), 2) for key, value in figures.items()}
    memory = {"server_mb": megabytes} if megabytes else {}
    return {"name": name, "connections": connections, **rounded, **memory}


parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("long", type=Path)
parser.add_argument("short", type=Path)
parser.add_argument("url")
parser.add_argument("measurements", nargs="+", choices=LOADS)
parser.add_argument("--max-tokens", type=int, default=256, help="the model's limit")
parser.add_argument("--seconds", type=float, default=5.0, help="for each measurement")
parser.add_argument("--processes", type=int, default=2, help="that send requests")
parser.add_argument("--connections", type=int, help="instead of each load's own number")
parser.add_argument("--pid", type=int, help="also give this process's memory, from time to time")
given = parser.parse_args()
address, long, short = urlsplit(given.url), read_texts(given.long), read_texts(given.short)
for each in given.measurements:
    sys.stdout.write(json.dumps(measure(each)) + "\n")
    sys.stdout.flush()
