"""Records what a trace shows of a request. `tracing` makes the spans, in the engine's process."""

import re
import time
from collections import deque
from typing import Any, NamedTuple

from encoderq_worker.broker.connection import Broker
from encoderq_worker.frontend.context import Observer
from encoderq_worker.frontend.request import Request
from encoderq_worker.monitoring.stats import moments

#: A span costs more than a small request does, so only this many requests wait for theirs.
MOST_RECORDS = 100
# The fourth part holds the flags, of which only the lowest bit says this.
_SAMPLED = re.compile(r"(?:[^-]*-){3}[0-9a-f][13579bdf]")


class SpanRecord(NamedTuple):
    traceparent: str
    task: str
    attributes: dict[str, Any]
    moments: tuple[float, ...]


class SpanRecorder(Observer):
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._records: deque[SpanRecord] = deque(maxlen=MOST_RECORDS)

    def take(self) -> list[SpanRecord]:
        return [self._records.popleft() for _ in range(len(self._records))]

    def answered(self, requests: list[Request]) -> None:
        for request in requests:
            # A trace that its producer did not sample would only push out one that it did.
            if (parent := request.traceparent) is None or not _SAMPLED.match(parent):
                continue
            attributes = {
                "messaging.system": "redis",
                "messaging.operation.name": "process",
                "messaging.message.id": request.id,
                "encoderq.model": request.model,
                "encoderq.lane": request.lane,
                "encoderq.status": request.status,
                "encoderq.texts": len(request.output.lengths),
                "encoderq.tokens": sum(request.output.lengths),
            }
            if request.failure:
                attributes["error.type"] = request.failure.code
            times = moments(request, self._broker.clock_offset_s, time.monotonic())
            self._records.append(SpanRecord(parent, request.task, attributes, times))
