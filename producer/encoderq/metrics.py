"""The queues' metrics and an HTTP server for them, which workers and `encoderq status` share."""

import socket
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from redis import RedisError

from encoderq.queues import Depth, Queue, summed
from encoderq.tenants import MOST_LABELS, OTHERS

#: Gives what is wrong, if anything is.
Check = Callable[[], str | None]


def queue_metrics(depths: Mapping[Queue, Depth]) -> Iterator[Metric]:
    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"encoderq_{name}", meaning, labels=["model", *labels])

    depth = gauge("queue_depth", "Requests in Redis, for all workers.", "lane", "state")
    age = gauge("queue_age_seconds", "How long the oldest has waited.", "lane")
    for lane, found in summed(depths, "model", "lane").items():
        for state in ("waiting", "held", "delayed"):
            depth.add_metric([*lane, state], getattr(found, state))
        age.add_metric(lane, found.age_s)
    backlog = gauge("backlog", "Requests that wait or are held, which is what to scale by.")
    for model, found in summed(depths, "model").items():
        backlog.add_metric(model, found.waiting + found.held)

    of_tenants = gauge("tenant_backlog", "The same, by tenant.", "tenant")
    largest_first = sorted(summed(depths, "model", "tenant").items(), key=lambda x: -x[1].waiting)
    shown: Counter[tuple[str, str]] = Counter()
    for place, ((name, tenant), found) in enumerate(largest_first):
        shown[name, tenant if place < MOST_LABELS else OTHERS] += found.waiting + found.held
    for labels, count in shown.items():
        of_tenants.add_metric(labels, count)
    yield from (depth, age, backlog, of_tenants)


def http_server(
    host: str, port: int, metrics: Collector, checks: Mapping[str, Check]
) -> ThreadingHTTPServer:
    """A server that listens, for /metrics and for the path of each check."""
    registry = CollectorRegistry()
    registry.register(metrics)
    ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                try:
                    self._answer(HTTPStatus.OK, generate_latest(registry), CONTENT_TYPE_LATEST)
                except RedisError:  # no figure at all, so that nothing takes the queues for empty
                    self._answer(HTTPStatus.SERVICE_UNAVAILABLE, b"Redis does not answer\n")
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

    return Server((host, port), Handler)
