"""Runs producers side by side, and sums up what they saw and what the workers did."""

import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import msgpack
import numpy as np

from encoderq import EncoderqError
from encoderq.presence import STAGES, live_workers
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


_POLL_S = 0.02
_PATIENCE_S = 30


class Workers:
    def __init__(self, redis: Any, model: str) -> None:
        self._redis = redis
        self._model = model
        self._counts = self._next_counts()

    def describe(self) -> list[dict[str, str]]:
        reports = (beat["reports"][self._model] for beat in self._beats().values())
        return [{"backend": each["backend"], "device": each["device"]} for each in reports]

    def since_last_asked(self, lane: str, seconds: float) -> dict[str, Any]:
        """The workers' figures over `seconds` of load. The times by stage are those of `lane`."""
        before, self._counts = self._counts, self._next_counts()
        done = {name: count - before[name] for name, count in self._counts.items()}
        requests = max(done.get(f"{lane}.requests", 0), 1)
        return {
            "stage_ms": {each: 1000 * done.get(f"{lane}.{each}", 0) / requests for each in STAGES},
            "tokens_a_batch": done["tokens"] / max(done["batches"], 1),
            "idle_share": max(1 - done["busy_s"] / seconds / self._counts["workers"], 0),
        }

    def _beats(self) -> dict[str, dict[str, Any]]:
        beats = live_workers(self._redis)
        return {name: beat for name, beat in beats.items() if self._model in beat["models"]}

    def _next_counts(self) -> Counter[str]:
        """Waits for each worker's next heartbeat, which has all that it has done by now."""
        stale, give_up = self._beats(), time.monotonic() + _PATIENCE_S
        while not (beats := self._beats()) or any(beats.get(n) == b for n, b in stale.items()):
            if time.monotonic() > give_up:
                raise EncoderqError(f"no live worker serves {self._model}")
            time.sleep(_POLL_S)
        counts = Counter(workers=len(beats))
        for beat in beats.values():
            report = beat["reports"][self._model]
            counts.update({name: report[name] for name in ("tokens", "batches", "busy_s")})
            for lane, times in (report["stage_s"] or {}).items():
                counts.update({f"{lane}.{name}": value for name, value in times.items()})
        return counts
