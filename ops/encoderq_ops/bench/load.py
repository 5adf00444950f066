"""Runs producers side by side, and sums up what they saw."""

import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace

import msgpack
import numpy as np

from encoderq import EncoderqError
from encoderq_ops.bench import producer
from encoderq_ops.bench.producer import LoadPlan, Tally

Figures = dict[str, float]

_HEAD_START_S = 0.05


def run(*loads: tuple[LoadPlan, int]) -> list[Figures]:
    """Run loads together. Each is a plan, and how many producers follow it.

    Rates count from the first request to the last reply, so they include filling and draining.
    """
    with ExitStack() as stack:
        groups = [[_spawn(stack) for _ in range(producers)] for _, producers in loads]
        for (plan, _), group in zip(loads, groups, strict=True):
            for seed, child in enumerate(group):
                _send(child, vars(replace(plan, seed=plan.seed + seed)))
        children = [child for group in groups for child in group]
        for child in children:
            if not (child.stdout and child.stdout.read(1)):
                raise EncoderqError("a producer did not start")
        start = time.time() + _HEAD_START_S
        for child in children:
            _send(child, start)
        return [_sum_up([_tally(child) for child in group], start) for group in groups]


def _spawn(stack: ExitStack) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", producer.__name__]
    child = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    )
    stack.callback(child.kill)
    return child


def _send(child: "subprocess.Popen[bytes]", message: object) -> None:
    if child.stdin:
        child.stdin.write(msgpack.packb(message))
        child.stdin.flush()


def _tally(child: "subprocess.Popen[bytes]") -> Tally:
    packed = child.stdout.read() if child.stdout else b""
    tally = Tally(**msgpack.unpackb(packed)) if packed else Tally(error="a producer failed")
    if tally.error:
        raise EncoderqError(f"the benchmark stopped: {tally.error}")
    return tally


def _sum_up(tallies: list[Tally], start: float) -> Figures:
    seconds = max(tally.finished_at for tally in tallies) - start
    latencies_ms = np.concatenate([tally.latencies_s for tally in tallies]) * 1000
    requests = sum(tally.requests for tally in tallies)
    return {
        "seconds": seconds,
        "requests": requests,
        "requests_per_s": requests / seconds,
        "texts_per_s": sum(tally.texts for tally in tallies) / seconds,
        "tokens_per_s": sum(tally.tokens for tally in tallies) / seconds,
        "p50_ms": float(np.percentile(latencies_ms, 50)),
        "p99_ms": float(np.percentile(latencies_ms, 99)),
    }
