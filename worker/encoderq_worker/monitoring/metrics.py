"""Serves /metrics, /live and /ready. Metrics are made when scraped, so requests pay nothing."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

import redis
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from encoderq import queues
from encoderq.metrics import Check, http_server, queue_metrics
from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.errors import StartupError
from encoderq_worker.core.threads import start_thread
from encoderq_worker.monitoring.reports import Totals
from encoderq_worker.monitoring.stats import BOUNDS_S, Ending

Reports = dict[str, dict[str, Any]]

_OF_A_MODEL: list[tuple[type[CounterMetricFamily | GaugeMetricFamily], str, str, str]] = [
    (CounterMetricFamily, "batches", "batches", "Micro-batches run."),
    (CounterMetricFamily, "batch_texts", "texts", "Texts in those batches."),
    (CounterMetricFamily, "batch_tokens", "tokens", "Tokens in those batches."),
    (CounterMetricFamily, "engine_busy_seconds", "busy_s", "Time with a batch in flight."),
    (GaugeMetricFamily, "batch_max_tokens", "max_num_tokens", "Tokens in a full batch."),
    (
        GaugeMetricFamily,
        "paused_requests",
        "paused",
        "Bulk replies that wait for free memory in Redis.",
    ),
    (GaugeMetricFamily, "memory_bytes", "memory_bytes", "Memory in use on the device."),
    (GaugeMetricFamily, "gpu_idle_ratio", "gpu_idle_share", "Recent time with no kernel running."),
]
# In the order of `Usage`.
_OF_A_TENANT = [
    ("tenant_requests", "Requests answered, by tenant."),
    ("tenant_tokens", "Their input tokens."),
    ("tenant_wait_seconds", "Their time from enqueue until they began to run."),
]
_LANE = ["model", "lane"]


class Metrics(Collector):
    def __init__(self, broker: Broker, totals: Totals, reports: Callable[[], Reports]) -> None:
        self._broker = broker
        self._totals = totals
        self._reports = reports

    def collect(self) -> Iterator[Metric]:
        reports = self._reports()
        yield from _engines(reports)
        yield from self._requests()
        yield from self._tenants()
        # The rest is still worth having while Redis is away.
        with suppress(redis.RedisError):
            active = queues.active(self._broker.redis, list(reports))
            yield from queue_metrics(queues.depths_of(self._broker.redis, active))

    def _tenants(self) -> Iterator[Metric]:
        for place, (name, meaning) in enumerate(_OF_A_TENANT):
            family = CounterMetricFamily(f"encoderq_{name}", meaning, labels=["model", "tenant"])
            for labels, usage in self._totals.usage.labelled.items():
                family.add_metric(labels, usage[place])
            yield family

    def _requests(self) -> Iterator[Metric]:
        counts = self._totals.counts
        ended = CounterMetricFamily(
            "encoderq_requests", "Requests answered.", labels=Ending._fields
        )
        for ending, count in counts.endings.items():
            ended.add_metric(ending, count)
        again = CounterMetricFamily(
            "encoderq_requests_resumed", "Taken over, or back from a delay.", labels=["model"]
        )
        for model, count in counts.taken_again.items():
            again.add_metric([model], count)
        whole = HistogramMetricFamily(
            "encoderq_request_seconds", "From enqueue to commit, of successes.", labels=_LANE
        )
        stages = CounterMetricFamily(
            "encoderq_stage_seconds", "The same time, by stage.", labels=[*_LANE, "stage"]
        )
        for lane, times in counts.times.items():
            bounds = [*map(str, map(float, BOUNDS_S)), "+Inf"]
            buckets = list(zip(bounds, accumulate(times.counts), strict=True))
            whole.add_metric(lane, buckets, sum(times.stage_s.values()))
            for stage, seconds in times.stage_s.items():
                stages.add_metric([*lane, stage], seconds)
        yield from (ended, again, whole, stages)


def _engines(reports: Reports) -> Iterator[Metric]:
    for kind, name, field, meaning in _OF_A_MODEL:
        family = kind(f"encoderq_{name}", meaning, labels=["model"])
        for model, report in reports.items():
            if field in report:
                family.add_metric([model], report[field])
        yield family
    held = GaugeMetricFamily("encoderq_held_requests", "In this worker.", labels=["model", "stage"])
    for model, report in reports.items():
        for stage, count in report["held"].items():
            held.add_metric([model, stage], count)
    yield held


def serve_http(host: str, port: int, metrics: Collector, checks: dict[str, Check]) -> None:
    try:
        start_thread("http", http_server(host, port, metrics, checks).serve_forever)
    except OSError as error:
        raise StartupError(f"cannot listen on {host}:{port} (--metrics-port): {error}") from None
