"""The gateway's Prometheus metrics, summed over its processes."""

import os
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

#: Names the folder through which several processes share their counts.
FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)


class Metrics:
    """Counts and times answers. A route is its pattern, so no label holds a caller's text."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        seconds = Histogram(
            "encoderq_http_request_seconds",
            "From a request's headers to its answer. The status is 499 if the caller hung up.",
            ("route", "status"),
            registry=self._registry,
            buckets=_BOUNDS_S,
        )
        self._series: Any = cache(seconds.labels)
        if FOLDER_VARIABLE in os.environ:
            self._registry = CollectorRegistry()
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]

    def count(self, route: str, status: int, seconds: float) -> None:
        self._series(route, status).observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)
