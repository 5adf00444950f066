"""Serves /metrics, /live and /ready. Metrics are made when scraped, so requests pay nothing."""

import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from typing import Any

import redis
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from encoderq import queues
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
        # The rest is still worth having while Redis is away.
        with suppress(redis.RedisError):
            yield from _queues(queues.depths(self._broker.redis, list(reports)))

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


def _queues(depths: dict[Any, queues.Depth]) -> Iterator[Metric]:
    depth = GaugeMetricFamily(
        "encoderq_queue_depth", "Requests in Redis, for all workers.", labels=[*_LANE, "state"]
    )
    age = GaugeMetricFamily(
        "encoderq_queue_age_seconds", "How long the oldest has waited.", labels=_LANE
    )
    for lane, found in depths.items():
        for state in ("waiting", "held", "delayed"):
            depth.add_metric([*lane, state], getattr(found, state))
        age.add_metric(lane, found.age_s)
    yield from (depth, age)


#: Gives what is wrong, if anything is.
Check = Callable[[], str | None]


def serve_http(host: str, port: int, metrics: Collector, checks: dict[str, Check]) -> None:
    registry = CollectorRegistry()
    registry.register(metrics)
    ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self._answer(HTTPStatus.OK, generate_latest(registry), CONTENT_TYPE_LATEST)
            elif path not in checks:
                self._answer(HTTPStatus.NOT_FOUND, f"try /metrics, {', '.join(checks)}\n".encode())
            elif problem := checks[path]():
                self._answer(HTTPStatus.SERVICE_UNAVAILABLE, f"{problem}\n".encode())
            else:
                self._answer(HTTPStatus.OK, b"ok\n")

        def _answer(self, status: HTTPStatus, body: bytes, kind: str = "text/plain") -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_args: Any) -> None:
            """Ignore a scraper that hangs up."""

    try:
        start_thread("http", Server((host, port), Handler).serve_forever)
    except OSError as error:
        raise StartupError(f"cannot listen on {host}:{port} (--metrics-port): {error}") from None
