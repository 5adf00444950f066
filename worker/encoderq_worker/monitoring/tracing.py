"""OpenTelemetry spans for requests that carry a `traceparent`. Importing this needs the SDK."""

import os
import re
import time
from collections import deque
from itertools import pairwise
from typing import Any, NamedTuple

import structlog
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from encoderq.presence import STAGES
from encoderq_worker.broker.connection import Broker
from encoderq_worker.frontend.context import Observer
from encoderq_worker.frontend.request import Request
from encoderq_worker.monitoring.stats import moments

log = structlog.get_logger()

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
# A span costs more than a small request does, so no more than this many requests get them.
_MOST_A_FLUSH = 100
FLUSH_EVERY_S = 0.5
# The fourth part holds the flags, of which only the lowest bit says this.
_SAMPLED = re.compile(r"(?:[^-]*-){3}[0-9a-f][13579bdf]")


class _Record(NamedTuple):
    traceparent: str
    task: str
    attributes: dict[str, Any]
    moments: tuple[float, ...]


def find_provider() -> TracerProvider | None:
    """The program's own, or else one for the OTLP endpoint that the environment names."""
    if isinstance(own := trace.get_tracer_provider(), TracerProvider):
        return own
    if not any(map(os.environ.get, _ENDPOINTS)):
        return None
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    except ImportError:
        log.warning("no traces are sent; install encoderq's tracing extra for the OTLP exporter")
        return None
    name = os.environ.get("OTEL_SERVICE_NAME", "encoderq")
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


class Tracing(Observer):
    """Makes spans afterwards, from a request's recorded moments, and off its path."""

    def __init__(self, provider: TracerProvider, broker: Broker) -> None:
        self._tracer = provider.get_tracer("encoderq")
        self._broker = broker
        self._records: deque[_Record] = deque(maxlen=_MOST_A_FLUSH)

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
            self._records.append(_Record(parent, request.task, attributes, times))

    def flush(self) -> None:
        to_wall_clock = time.time() - time.monotonic()
        for _ in range(len(self._records)):
            parent, task, attributes, times = self._records.popleft()
            nanoseconds = [round((moment + to_wall_clock) * 1e9) for moment in times]
            span = self._tracer.start_span(
                f"encoderq.{task or 'unknown'}",
                TraceContextTextMapPropagator().extract({"traceparent": parent}),
                trace.SpanKind.CONSUMER,
                attributes,
                start_time=nanoseconds[0],
            )
            if "error.type" in attributes:
                span.set_status(trace.StatusCode.ERROR)
            within = trace.set_span_in_context(span)
            for stage, (start, end) in zip(STAGES, pairwise(nanoseconds), strict=True):
                self._tracer.start_span(stage, within, start_time=start).end(end)
            span.end(nanoseconds[-1])
