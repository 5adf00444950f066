"""Counts what became of requests, and where their time went."""

import threading
from bisect import bisect_left
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

import pynvml

from encoderq.presence import STAGES
from encoderq_worker.broker.connection import Broker
from encoderq_worker.engine.request import Stage
from encoderq_worker.frontend.context import Observer
from encoderq_worker.frontend.engine_client import EngineClient
from encoderq_worker.frontend.request import Request
from encoderq_worker.models.spec import ModelSpec

BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600, 3600)


class Ending(NamedTuple):
    model: str
    lane: str
    task: str
    status: str
    code: str


@dataclass
class Times:
    """How long one lane's successful requests took."""

    #: How many took, from enqueue to commit, up to each of `BOUNDS_S`, and longer.
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))
    stage_s: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))


def moments(request: Request, clock_offset_s: float, now: float) -> tuple[float, ...]:
    """Where each of `STAGES` began, and where the last ended. One never reached takes no time."""
    output, claimed_at = request.output, request.claimed_at
    enqueued_at = request.enqueued_ms / 1000 + clock_offset_s
    ended_at = output.ended_at or claimed_at
    return (
        enqueued_at if enqueued_at < claimed_at else claimed_at,  # noqa: FURB136 (min is slower)
        claimed_at,
        output.submitted_at or ended_at,
        output.started_at or ended_at,
        ended_at,
        now,
    )


class Stats(Observer):
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._lock = threading.Lock()
        self._endings: Counter[Ending] = Counter()
        self._times: defaultdict[tuple[str, str], Times] = defaultdict(Times)
        self.taken_again: Counter[str] = Counter()
        self.answered_at = monotonic()

    def resumed(self, requests: list[Request]) -> None:
        with self._lock:
            self.taken_again[requests[0].model] += len(requests)

    def answered(self, requests: list[Request]) -> None:
        now = self.answered_at = monotonic()
        if not requests:
            return
        kinds = Counter(
            [
                (r.task, r.status, r.failure.code) if r.failure else (r.task, "ok", "")
                for r in requests
            ]
        )
        model, lane, offset_s = requests[0].model, requests[0].lane, self._broker.clock_offset_s
        rows = [moments(request, offset_s, now) for request in requests if not request.failure]
        with self._lock:
            for (task, status, code), count in kinds.items():
                self._endings[Ending(model, lane, task or "unknown", status, code)] += count
            times = self._times[model, lane]
            for row in rows:
                times.counts[bisect_left(BOUNDS_S, now - row[0])] += 1
            sums = list(map(sum, zip(*rows, strict=True)))
            for stage, start, end in zip(STAGES, sums, sums[1:], strict=False):
                times.stage_s[stage] += end - start

    def endings(self) -> dict[Ending, int]:
        with self._lock:
            return dict(self._endings)

    def times(self) -> dict[tuple[str, str], Times]:
        with self._lock:
            return {k: Times(t.counts.copy(), t.stage_s.copy()) for k, t in self._times.items()}

    def by_task(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for ending, count in self.endings().items():
            counts[ending.task] += count
        return counts


def report(
    spec: ModelSpec, engine: EngineClient, stats: Stats, held: list[Request], gpu_uuid: str | None
) -> dict[str, Any]:
    """One model's statistics as plain data, for heartbeats, `celery inspect` and metrics."""
    name = spec.name
    held = [request for request in held if request.model == name]
    stages = Counter([engine.progress(request)[0] for request in held])
    outcomes = dict.fromkeys(("ok", "cancelled", "timed_out", "error"), 0)
    for ending, count in stats.endings().items():
        outcomes[ending.status] += count if ending.model == name else 0
    made = {
        **engine.stats(),
        "revision": spec.revision,
        "held": {stage.value: stages[stage] for stage in Stage},
        "paused": sum(request.is_paused for request in held),
        "outcomes": outcomes,
        "stage_s": {
            lane: {"requests": sum(times.counts), **times.stage_s}
            for (model, lane), times in stats.times().items()
            if model == name
        },
    }
    if gpu_uuid and made["backend"] != "cpu":
        with suppress(pynvml.NVMLError):
            rates = pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid))
            made["gpu_idle_share"] = 1 - rates.gpu / 100
    return made
