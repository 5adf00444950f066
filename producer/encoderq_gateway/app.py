"""Puts the dialects' routes together, and serves them."""

import gc
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from encoderq._malloc import keep_freed_buffers
from encoderq_gateway import openapi
from encoderq_gateway.call import Call, Gateway
from encoderq_gateway.config import GatewayConfig
from encoderq_gateway.dialects import cohere, native, openai, tei
from encoderq_gateway.errors import HttpError
from encoderq_gateway.http_protocol import HttpProtocol
from encoderq_gateway.metrics import FOLDER_VARIABLE
from encoderq_gateway.operation import Endpoint, Operation, json_response

DIALECTS = (openai.dialect, tei.dialect, cohere.dialect, native.dialect)

_CONFIG_VARIABLE = "ENCODERQ_GATEWAY_CONFIG"
# Longer than that of most load balancers, which must be the ones to close an idle connection.
_KEEP_ALIVE_S = 75
_BACKLOG = 16_384
_ALLOCATIONS_A_COLLECTION = 50_000


def serve(config: GatewayConfig) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the open requests."""
    # uvicorn raises the signal again when it has drained, which is no failure.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _allow_more_connections()
    # Each of uvicorn's processes makes its own app, and only the environment reaches them.
    os.environ[_CONFIG_VARIABLE] = msgspec.json.encode(config, enc_hook=str).decode()
    with ExitStack() as stack:
        if config.processes > 1:
            os.environ[FOLDER_VARIABLE] = stack.enter_context(tempfile.TemporaryDirectory())
        logs: dict[str, Any] = uvicorn.config.LOGGING_CONFIG
        logs["loggers"]["encoderq"] = {"handlers": ["default"], "level": "INFO"}
        uvicorn.run(
            f"{__name__}:from_environment",
            factory=True,
            host=config.host,
            port=config.port,
            workers=config.processes,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=round(config.drain_s),
            access_log=False,
            proxy_headers=False,
            server_header=False,
            http=HttpProtocol,
            ws="none",
        )


def _allow_more_connections() -> None:
    """Many systems start a process with a limit of 1,024 open files, which it may raise."""
    with suppress(ImportError, ValueError):  # Windows has none, and macOS refuses its own hard one
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def from_environment() -> ASGIApp:
    settings = os.environ[_CONFIG_VARIABLE]
    config = msgspec.json.decode(settings, type=GatewayConfig, dec_hook=lambda _, x: Path(x))
    app = make_app(config)
    keep_freed_buffers()
    # A collection that walked all of start-up's objects would stall every request.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
    return app


def make_app(config: GatewayConfig) -> ASGIApp:
    gateway = Gateway(config)
    operations = [operation for dialect in DIALECTS for operation in dialect.operations]
    described = openapi.document(operations, bool(gateway.api_keys))

    async def document(_call: Call) -> Any:
        return described

    async def page(_call: Call) -> Response:
        return HTMLResponse(openapi.page(described))

    for path, handler in {"/openapi.json": document, "/docs": page}.items():
        operations.append(Operation(native.dialect, "GET", path, handler, "", None, None))

    @asynccontextmanager
    async def lifespan(_app: Starlette) -> AsyncIterator[None]:
        yield
        await gateway.dispatcher.close()

    endpoints = {(x.method, x.path): Endpoint(gateway, x) for x in operations}
    routes = [Route(path, each, methods=[method]) for (method, path), each in endpoints.items()]
    app = Starlette(routes=routes, lifespan=lifespan, exception_handlers={HTTPException: _no_route})
    # A redirect would go to whichever host the request names.
    app.router.redirect_slashes = False
    posts = {path: each for (method, path), each in endpoints.items() if method == "POST"}

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        """The paths of POSTs have no parameters, and Starlette's layers would cost them a tenth."""
        endpoint = posts.get(scope["path"]) if scope.get("method") == "POST" else None
        await (endpoint or app)(scope, receive, send)

    return route


async def _no_route(_request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)  # noqa: S101 (it is registered for no other)
    failure = HttpError(error.status_code, "no_route", f"{error.detail}; /docs lists the routes")
    return json_response(native.dialect.error(failure), failure.status, dict(error.headers or {}))
