"""What front ends report to the engine's process, which sums it up as one worker's."""

import threading
import time
from collections import Counter, deque
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml
from msgspec import Struct

from encoderq_worker.broker.connection import Broker
from encoderq_worker.engine.core import EngineCore
from encoderq_worker.engine.request import Stage
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.monitoring.events import MOST_UNSENT, Event
from encoderq_worker.monitoring.spans import MOST_RECORDS, SpanRecord
from encoderq_worker.monitoring.stats import Counts
from encoderq_worker.monitoring.usage import UsageTotals


class HeldRequest(NamedTuple):
    """What `celery inspect` shows of a request."""

    id: str
    task_name: str
    sizes: dict[str, Any]
    stage: Stage
    started_at: float


class Report(Struct, frozen=True, kw_only=True):
    """How a front end stands. Its moments are on the monotonic clock, which processes share."""

    pid: int

    # What has happened since its last report.
    counts: Counts | None
    events: list[Event]
    spans: list[SpanRecord]

    #: Its requests, by model and stage.
    held: Counter[tuple[str, Stage]]
    #: By model, those whose replies wait for free memory in Redis.
    paused: Counter[str]
    #: When the oldest of the others was claimed, if there is one.
    busy_since: float | None
    #: Only if they were asked for.
    requests: list[HeldRequest] | None

    # As in `Broker`.
    failed_at: float
    refused_at: float
    refusal: str

    #: Whether it has read the stored cancels, and has added and removed the models that it was to.
    is_ready: bool
    #: Its models, each with whether it still claims for it.
    models: dict[str, bool]
    #: Whether it can take more requests, as it does unless it was told to pause or to stop.
    is_claiming: bool
    #: Whether a thread is still at `try_suspects` or `close`.
    has_errand: bool
    suspect_waits: bool
    holds_suspect: bool


class Totals:
    """What has happened since the worker started, in all the front ends that it has had."""

    def __init__(self, broker: Broker) -> None:
        self._lock = threading.Lock()
        #: It is replaced, and never changed.
        self.counts = Counts()
        self.usage = UsageTotals(broker)
        self.answered_at = time.monotonic()
        # Their readers take them out.
        self.events: deque[Event] = deque(maxlen=MOST_UNSENT)
        self.spans: deque[SpanRecord] = deque(maxlen=MOST_RECORDS)

    def add(self, report: Report) -> None:
        with self._lock:
            self.events += report.events
            self.spans += report.spans
            if report.counts:
                self.counts += report.counts
                self.usage.add(report.counts.usage)
                self.answered_at = time.monotonic()


def model_report(
    spec: ModelSpec, engine: EngineCore, counts: Counts, reports: list[Report], gpu_uuid: str | None
) -> dict[str, Any]:
    """One model's statistics as plain data, for heartbeats, `celery inspect` and metrics."""
    name = spec.name
    outcomes = dict.fromkeys(("ok", "cancelled", "timed_out", "error"), 0)
    for ending, count in counts.endings.items():
        outcomes[ending.status] += count if ending.model == name else 0
    made = {
        **engine.stats(),
        "revision": spec.revision,
        "held": {stage.value: sum(each.held[name, stage] for each in reports) for stage in Stage},
        "paused": sum(each.paused[name] for each in reports),
        "outcomes": outcomes,
        "stage_s": {
            lane: {"requests": sum(times.counts), **times.stage_s}
            for (model, lane), times in counts.times.items()
            if model == name
        },
    }
    if gpu_uuid and engine.is_on_gpu:
        with suppress(pynvml.NVMLError):
            rates = pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid))
            made["gpu_idle_share"] = 1 - rates.gpu / 100
    return made
