"""Serves /metrics, /live and /ready over HTTP."""

import socket
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

from encoderq_worker.core.errors import StartupError
from encoderq_worker.core.threads import start_thread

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
            """A scraper that hangs up is no news."""

    try:
        start_thread("http", Server((host, port), Handler).serve_forever)
    except OSError as error:
        raise StartupError(f"cannot listen on {host}:{port} (--metrics-port): {error}") from None
