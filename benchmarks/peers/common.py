"""What the peers share. They run in an environment with PyTorch, and without encoderq."""

import argparse
import gzip
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model")
    parser.add_argument("texts", type=read_texts, help="JSON Lines with a `text` field")
    return parser


def read_texts(name: str) -> list[str]:
    content = Path(name).read_bytes()
    lines = (gzip.decompress(content) if name.endswith(".gz") else content).splitlines()
    return [json.loads(line)["text"] for line in lines]


def median_seconds(call: Callable[[], object], times: int) -> float:
    """After one call to warm up."""
    call()
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def report(**figures: object) -> None:
    sys.stdout.write(json.dumps(figures) + "\n")
