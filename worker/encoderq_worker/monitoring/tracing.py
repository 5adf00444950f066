"""OpenTelemetry spans for requests that carry a `traceparent`. Importing this needs the SDK."""

import os
import time
from collections import deque
from itertools import pairwise

import structlog
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from encoderq.presence import STAGES
from encoderq_worker.monitoring.spans import SpanRecord

log = structlog.get_logger()

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
FLUSH_EVERY_S = 0.5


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


class Tracing:
    """Makes spans afterwards, from a request's recorded moments, and off its path."""

    def __init__(self, provider: TracerProvider, records: deque[SpanRecord]) -> None:
        self._tracer = provider.get_tracer("encoderq")
        self._records = records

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
