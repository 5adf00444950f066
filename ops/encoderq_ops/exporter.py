"""The queues' metrics, read from Redis alone. So they are there while no worker is."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from encoderq import keys, queues
from encoderq.metrics import queue_metrics
from encoderq.presence import live_workers

# Only a search of every key finds a name that was never served. It gets this share of the time.
_SEARCH_SHARE = 0.01


class Exporter(Collector):
    def __init__(self, redis: Any, always: Iterable[str]) -> None:
        """Set it up. The names in `always` have figures even before they have queues."""
        self._redis, self._always = redis, set(always)
        self._found: set[str] = set()
        self._search_at = -math.inf

    def collect(self) -> Iterator[Metric]:
        redis, start = self._redis, time.monotonic()
        if start >= self._search_at:
            self._found = {queue.model for queue in queues.search(redis)}
            self._search_at = start + (time.monotonic() - start) / _SEARCH_SHARE
        served = map(bytes.decode, redis.hkeys(keys.MODELS))
        names = sorted(self._found.union(self._always, served))
        yield from queue_metrics(queues.depths_of(redis, queues.active(redis, names)))
        beats = live_workers(redis).values()
        workers = GaugeMetricFamily("encoderq_workers", "Live workers.", labels=["model"])
        for name in names:
            workers.add_metric([name], sum(name in beat["models"] for beat in beats))
        yield workers
