"""redis-py's connections, made to follow the primary and to raise the errors of `retries`."""

import asyncio
import math
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import redis
import redis.asyncio

from encoderq.primary import Primary
from encoderq.retries import (
    LARGE_COMMAND_BYTES,
    ClosedOnLargeCommand,
    NotPrimary,
    as_outage,
    is_outage,
)

# Each mixin stands before one of redis-py's classes, whose attributes it uses.
if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object

Command = Sequence[Any]
IS_REDIS_PY_5 = not hasattr(redis.Connection, "connect_check_health")
_encode: Any = cast(Any, redis.connection).Encoder("utf-8", "strict", False).encode

# A socket's timeout covers a whole send, so a large command goes in parts.
_PART_BYTES = 1 << 20
#: When waits for Redis end, on the monotonic clock.
DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)


@contextmanager
def deadline(moment: float) -> Iterator[None]:
    """Make connections wait for Redis only until this moment of the monotonic clock."""
    token = DEADLINE.set(moment)
    try:
        yield
    finally:
        DEADLINE.reset(token)


def pack(commands: Sequence[Command]) -> bytes:
    """Encode commands for Redis. It copies a large argument once, and hiredis three times."""
    parts = []
    for command in commands:
        parts.append(b"*%d" % len(command))
        for word in command:
            kind = type(word)
            data = word if kind is bytes else word.encode() if kind is str else _encode(word)
            parts += (b"$%d" % len(data), data)
    parts.append(b"")
    return b"\r\n".join(parts)


class _Shared(_Base):  # type: ignore[misc]
    """What blocking and asyncio connections have in common."""

    def __init__(self, *, primary: Primary, may_be_replica: bool = False, **options: Any) -> None:
        self._primary = primary
        self._may_be_replica = may_be_replica
        # The primary's generation when this connection was found to work.
        self._generation: int | None = None
        super().__init__(**options)

    def _accept(self, hello: list[Any], close: Callable[[], object]) -> None:
        """Ends the handshake. HELLO tells the server's role, whatever the user's ACL.

        Waiting for its answer also uses up TLS 1.3's session tickets, which redis-py's pool would
        take for a stale answer.
        """
        role = dict(zip(hello[::2], hello[1::2], strict=False)).get(b"role")
        if role == b"replica" and not self._may_be_replica:
            if self._primary.sentinels:
                self._primary.sentinels.prefer_next()
            raise NotPrimary(f"{self._host_error()} is a replica; use its primary.")
        self._generation = self._primary.generation
        self._primary.add(self, close)

    def translate(self, error: redis.RedisError, sent_large: bool) -> redis.RedisError:
        """The error to raise in its place. After an outage, the connection must be closed."""
        # Its subclasses, such as the one for LOADING, are answers of Redis's.
        is_closed = type(error) is redis.ConnectionError
        if isinstance(error, redis.ResponseError):
            is_closed = sent_large and str(error).startswith("Protocol error")
            error = redis.ConnectionError(str(error)) if is_closed else as_outage(error) or error
        if not is_outage(error) or self._generation != self._primary.generation:
            return error
        self._primary.interruptions += 1
        is_silent = isinstance(error, redis.TimeoutError) and time.monotonic() < DEADLINE.get()
        if is_silent or isinstance(error, NotPrimary):
            self._primary.close_all()
        return ClosedOnLargeCommand(str(error)) if is_closed and sent_large else error


class _Blocking(_Shared):
    _sent_large = False

    def __init__(self, **options: Any) -> None:
        options["redis_connect_func"] = _Blocking._log_in
        super().__init__(**options)

    @property
    def is_connected(self) -> bool:
        return self._sock is not None

    @property
    def socket_timeout(self) -> float:
        return _until_deadline(self._socket_timeout)

    @socket_timeout.setter
    def socket_timeout(self, seconds: float) -> None:
        self._socket_timeout = seconds

    @property
    def socket_connect_timeout(self) -> float:
        return _until_deadline(self._socket_connect_timeout)

    @socket_connect_timeout.setter
    def socket_connect_timeout(self, seconds: float) -> None:
        self._socket_connect_timeout = seconds

    def _open(self) -> None:
        if IS_REDIS_PY_5:
            self.connect()
        else:
            self.connect_check_health(check_health=False)

    def _connect(self) -> Any:
        self._generation = None
        if address := self._primary.locate():
            self.host, self.port = address
        return super()._connect()

    def _log_in(self) -> None:
        if IS_REDIS_PY_5:
            self.on_connect()
        else:
            self.on_connect_check_health(check_health=False)
        hello = []
        with suppress(redis.ResponseError):  # a proxy may not know it
            self.send_command("HELLO", 2, check_health=False)
            hello = self.read_response()
        # Not a TLS socket's own method, which is not safe from another thread.
        self._accept(hello, partial(socket.socket.shutdown, self._sock, socket.SHUT_RDWR))

    def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        if not self._sock:
            self._open()
        if check_health:
            self.check_health()
        self._guarded(super().send_packed_command, self._parts(command), check_health=False)

    def send_all(self, commands: Sequence[Command]) -> None:
        """Send commands in one write, without the layers that redis-py has around each."""
        if not self._sock:
            self._open()
        self._guarded(super().send_packed_command, self._parts([pack(commands)]), False)

    def read_response(self, *arguments: Any, **options: Any) -> Any:
        return self._guarded(super().read_response, *arguments, **options)

    def read_answer(self) -> Any:
        """Read a response. An error that leaves the connection sound is given, not raised."""
        try:
            return self._guarded(super().read_response)
        except redis.ResponseError as error:
            return error.with_traceback(None)

    def can_read(self, timeout: float = 0) -> Any:
        return self._guarded(super().can_read, timeout)

    def disconnect(self, *arguments: Any, **options: Any) -> None:
        self._primary.remove(self)
        super().disconnect(*arguments, **options)

    def _parts(self, command: Any) -> Any:
        """What to send for a packed command."""
        self._primary.follow()
        self._sent_large = sum(map(len, command)) >= LARGE_COMMAND_BYTES
        if not self._sent_large:
            return command
        return [
            memoryview(chunk)[start : start + _PART_BYTES]
            for chunk in command
            for start in range(0, len(chunk), _PART_BYTES)
        ]

    def _guarded(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        seconds = _until_deadline(self._socket_timeout)
        if self._sock and self._sock.gettimeout() != seconds:
            self._sock.settimeout(seconds)
        try:
            return call(*arguments, **options)
        except redis.RedisError as error:
            # With a timeout of the caller's own, as when it polls for messages, silence is no news.
            if isinstance(error, redis.TimeoutError) and "timeout" in options:
                raise
            if is_outage(translated := self.translate(error, self._sent_large)):
                self.disconnect()
            if translated is error:
                raise
            raise translated from error


class _Async(_Shared):
    """Only connects and logs in. `PipelinedConnection` does the rest."""

    _writer: Any

    async def connect(self) -> None:
        if self._primary.sentinels:
            self.host, self.port = await asyncio.to_thread(self._primary.locate)  # type: ignore[misc]
        try:
            await super().connect()
            hello = []
            try:
                await self.send_command("HELLO", 2, check_health=False)
                hello = await self.read_response()
            except redis.ResponseError as error:
                if as_outage(error):
                    raise
        except redis.RedisError as error:
            raise self.translate(error, False) from None
        loop, abort = asyncio.get_running_loop(), self._writer.transport.abort
        self._accept(hello, partial(loop.call_soon_threadsafe, abort))

    def hand_over(self, protocol: asyncio.Protocol) -> asyncio.StreamWriter:
        """Have `protocol` read the socket, which stays open while the writer is kept."""
        writer: asyncio.StreamWriter = self._writer
        if writer.transport.is_closing():
            raise redis.ConnectionError("Connection closed by server.")
        writer.transport.set_protocol(protocol)
        self._reader = self._writer = None
        return writer

    def parse_error(self, text: str) -> Any:
        return self._parser.parse_error(text)

    def follow_primary(self) -> None:
        self._primary.follow()

    def abort(self) -> None:
        self._primary.remove(self)
        writer, self._writer = self._writer, None
        if writer:
            writer.transport.abort()


def _until_deadline(seconds: float) -> float:
    if (moment := DEADLINE.get()) == math.inf:
        return seconds
    # A little more, so that a wait which the deadline ended is never taken for Redis's silence.
    return min(seconds, max(moment - time.monotonic(), 0) + 0.01)


def _by_scheme(mixin: type, library: Any) -> dict[str, Any]:
    bases = {
        "redis": library.Connection,
        "rediss": library.SSLConnection,
        "unix": library.UnixDomainSocketConnection,
    }
    return {scheme: type(base.__name__, (mixin, base), {}) for scheme, base in bases.items()}


#: Connection classes, by a URL's scheme.
BLOCKING = _by_scheme(_Blocking, redis)
ASYNC = _by_scheme(_Async, redis.asyncio)
