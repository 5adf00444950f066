"""Counts what became of requests, and where their time went."""

import threading
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from operator import add
from time import monotonic
from typing import NamedTuple

from encoderq.presence import STAGES
from encoderq.tenants import Usage
from encoderq_worker.broker.connection import Broker
from encoderq_worker.frontend.context import Observer
from encoderq_worker.frontend.request import Request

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

    def __add__(self, other: "Times") -> "Times":
        stage_s = {stage: self.stage_s[stage] + other.stage_s[stage] for stage in STAGES}
        return Times(list(map(add, self.counts, other.counts)), stage_s)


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


@dataclass
class Counts:
    """What became of requests over some time."""

    endings: Counter[Ending] = field(default_factory=Counter)
    #: By model and lane.
    times: dict[tuple[str, str], Times] = field(default_factory=dict)
    #: By model.
    taken_again: Counter[str] = field(default_factory=Counter)
    #: By model and tenant. A sum leaves it out, since it has no bound: see `UsageTotals`.
    usage: dict[tuple[str, str], Usage] = field(default_factory=dict)

    def __add__(self, other: "Counts") -> "Counts":
        times = {
            lane: self.times.get(lane, Times()) + other.times.get(lane, Times())
            for lane in self.times | other.times
        }
        return Counts(self.endings + other.endings, times, self.taken_again + other.taken_again)

    def by_task(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for ending, count in self.endings.items():
            counts[ending.task] += count
        return counts


class StatsRecorder(Observer):
    """Counts in a front end."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._lock = threading.Lock()
        self._counts = Counts()

    def take(self) -> Counts | None:
        """Give the counts since the last call, if there are any."""
        with self._lock:
            if not (self._counts.endings or self._counts.taken_again):
                return None
            counts, self._counts = self._counts, Counts()
            return counts

    def resumed(self, requests: list[Request]) -> None:
        with self._lock:
            self._counts.taken_again[requests[0].model] += len(requests)

    def answered(self, requests: list[Request]) -> None:
        if not requests:
            return
        kinds = Counter(
            [
                (r.task, r.status, r.failure.code) if r.failure else (r.task, "ok", "")
                for r in requests
            ]
        )
        model, lane, offset_s = requests[0].model, requests[0].lane, self._broker.clock_offset_s
        now = monotonic()
        every_row = [moments(request, offset_s, now) for request in requests]
        rows = [
            row for row, request in zip(every_row, requests, strict=True) if not request.failure
        ]
        by_tenant = defaultdict(list)
        for request, row in zip(requests, every_row, strict=True):
            by_tenant[request.share.tenant].append((sum(request.output.lengths), row[3] - row[0]))
        with self._lock:
            usage = self._counts.usage
            for tenant, its in by_tenant.items():
                more = Usage(len(its), *map(sum, zip(*its, strict=True)))
                usage[model, tenant] = usage.get((model, tenant), Usage()).plus(more)
            for (task, status, code), count in kinds.items():
                self._counts.endings[Ending(model, lane, task or "unknown", status, code)] += count
            if (times := self._counts.times.get((model, lane))) is None:
                times = self._counts.times[model, lane] = Times()
            for row in rows:
                times.counts[bisect_left(BOUNDS_S, now - row[0])] += 1
            sums = list(map(sum, zip(*rows, strict=True)))
            for stage, start, end in zip(STAGES, sums, sums[1:], strict=False):
                times.stage_s[stage] += end - start
