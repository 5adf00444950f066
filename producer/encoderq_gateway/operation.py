"""A route's description, and the steps that every request takes: `Endpoint.__call__`."""

import asyncio
import logging
import math
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_type_hints

import orjson
import redis
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from encoderq_gateway import bodies
from encoderq_gateway.call import Call, Gateway
from encoderq_gateway.errors import HttpError, as_http_error

log = logging.getLogger("encoderq.gateway")

Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)

# Most requests are answered by then, and are spared the task that listens for a hang-up.
_LISTEN_AFTER_S = 0.05
_LONGEST_UPLOAD_S = 60.0
_LOG_EVERY_S = 10.0


@dataclass(frozen=True)
class Operation:
    """A route. Its handler takes a `Call`, and `body` if there is one, and gives JSON's values."""

    dialect: "Dialect"
    method: str
    path: str
    handler: Handler
    summary: str
    #: The types of its body, or None, and of its answer.
    body: Any
    answer: Any
    status: int = 200
    is_form: bool = False
    needs_key: bool = True


@dataclass
class Dialect:
    """The routes of one API, and the shape of its errors."""

    name: str
    error: Callable[[HttpError], Any]
    operations: list[Operation] = field(default_factory=list)

    def route(self, method: str, *paths: str, **options: Any) -> Callable[[H], H]:
        """Add a handler. Its docstring and type hints describe it, unless `options` do."""

        def add(handler: H) -> H:
            hints = get_type_hints(handler, include_extras=True)
            about = {
                "summary": handler.__doc__,
                "body": hints.get("body"),
                "answer": hints["return"],
            }
            for path in paths:
                self.operations.append(Operation(self, method, path, handler, **about | options))
            return handler

        return add


def json_response(value: Any, status: int, headers: dict[str, str] | None) -> Response:
    content = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(content, status, headers, "application/json")


class Endpoint:
    """Serves one operation, as an ASGI app."""

    _logged_at = -math.inf

    def __init__(self, gateway: Gateway, operation: Operation) -> None:
        self._gateway, self._operation = gateway, operation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, operation = self._gateway, self._operation
        call, watch, size = Call(gateway, scope), _Interrupter(receive), 0
        try:
            call.read_headers(operation.needs_key)  # 1. Check the key, and read the headers.
            arguments = []
            if operation.body is not None:  # 2. Read the body, and check it.
                declared = int(call.headers.get(b"content-length", 0))
                size = len(
                    raw := await gateway.bodies.read(receive, declared, not operation.is_form)
                )
                arguments.append(await self._parse(raw, call))
                del raw
            watch.has_body = True
            answer = await operation.handler(call, *arguments)  # 3. Ask the workers.
            if not isinstance(answer, Response):
                answer = json_response(answer, operation.status, call.answer_headers or None)
        except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001 (each gets a status)
            failure = watch.cause or self._failure(error)
            answer = json_response(
                operation.dialect.error(failure), failure.status, failure.headers
            )
        finally:
            watch.stop()
            gateway.bodies.release(size)
        await answer(scope, receive, send)  # 4. Answer.
        gateway.metrics.count(
            operation.path, answer.status_code, time.monotonic() - call.started_at
        )

    async def _parse(self, raw: bytearray, call: Call) -> Any:
        if self._operation.is_form:
            content_type = call.headers.get(b"content-type", b"")
            return await bodies.parse_form(raw, content_type, self._operation.body)
        return bodies.parse_json(raw, self._operation.body)

    def _failure(self, error: BaseException) -> HttpError:
        if isinstance(error, ClientDisconnect):
            return _hung_up()
        if isinstance(error, asyncio.CancelledError):
            return HttpError(503, "unavailable", "the gateway is stopping (--drain-s)")
        if (failure := as_http_error(error)) is None:
            # Only the type and the place: the message could quote a text.
            log.error("%s failed: %s", self._operation.path, _without_message(error))
            return HttpError(500, "internal_error", "the gateway failed")
        cause = error if isinstance(error, redis.RedisError) else error.__cause__
        if failure.status == 503 and cause and time.monotonic() > self._logged_at + _LOG_EVERY_S:
            Endpoint._logged_at = time.monotonic()
            log.warning("cannot use Redis: %s", cause)
        return failure


class _Interrupter:
    """Cancels the current task if its body is too slow to come, or its caller hangs up."""

    __slots__ = ("_loop", "_pending", "_receive", "_task", "cause", "has_body")

    def __init__(self, receive: Receive) -> None:
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        self._receive = receive
        self._pending: Any = self._loop.call_later(_LISTEN_AFTER_S, self._look, 0.0)
        #: Until this is set, `receive` is for the body's reader.
        self.has_body = False
        #: Why it cancelled the task.
        self.cause: HttpError | None = None

    def stop(self) -> None:
        self._pending.cancel()
        self._pending = None

    def _look(self, waited_s: float) -> None:
        if self.has_body:
            self._pending = self._loop.create_task(self._listen())
        elif waited_s < _LONGEST_UPLOAD_S:
            pause_s = min(max(waited_s, _LISTEN_AFTER_S), 1)
            self._pending = self._loop.call_later(pause_s, self._look, waited_s + pause_s)
        else:
            message = f"the body did not come within {_LONGEST_UPLOAD_S:.0f} s"
            self._interrupt(HttpError(408, "timed_out", message))

    async def _listen(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._interrupt(_hung_up())

    def _interrupt(self, cause: HttpError) -> None:
        self.cause = cause
        if self._task:
            self._task.cancel()


def _hung_up() -> HttpError:
    return HttpError(499, "cancelled", "the caller hung up")


def _without_message(error: BaseException) -> str:
    return "\n".join([type(error).__name__, *traceback.format_tb(error.__traceback__)])
