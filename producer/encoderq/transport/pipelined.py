"""One asyncio connection to Redis, on which any number of tasks have commands under way."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context
from copy import copy
from typing import Any

import hiredis
import redis

from encoderq.connection import RedisTarget
from encoderq.connection_classes import deadline
from encoderq.retries import LARGE_COMMAND_BYTES, ClosedOnLargeCommand, is_outage
from encoderq.transport import GRACE_S

#: Is given Redis's answer, or the error that stands in its place.
OnAnswer = Callable[[Any], object]

# Silence is counted in ticks of the event loop, so a busy loop is not taken for a silent Redis.
_TICK_S = 0.1


class PipelinedConnection(asyncio.Protocol):
    """Writes the commands of one turn of the loop together, and hands out answers as they come.

    redis-py opens it, and from then on it is read here. Once closed, it stays closed.
    """

    def __init__(self, target: RedisTarget) -> None:
        """Start to connect. Commands may be given at once."""
        self._loop = asyncio.get_running_loop()
        self._redis = target.async_connection()
        self._reader = hiredis.Reader(redis.ConnectionError, self._redis.parse_error)
        self._stream: Any = None
        self._unsent: list[bytes] = []
        # For each unanswered command: who is told, when it gives up, and its size.
        self._unanswered: deque[tuple[OnAnswer, float, int]] = deque()
        self._ticking: asyncio.TimerHandle | None = None
        self._silent_s, self._unwritten = 0.0, 0
        self.is_closed = False
        #: Are told of each message that Redis pushes, and of the connection's end.
        self.on_push: OnAnswer = ignore
        self.on_closed: OnAnswer = ignore
        # It serves many callers, so it must not have the deadline of the first.
        self._opening = Context().run(self._loop.create_task, self._open())

    def __len__(self) -> int:
        return len(self._unanswered)

    @property
    def is_open(self) -> bool:
        return self._stream is not None and not self.is_closed

    def send(self, packed: bytes, on_answer: OnAnswer, give_up: float = math.inf) -> None:
        """Queue one command. Past `give_up`, it waits only as long as Redis keeps answering."""
        if not self._unanswered:
            self._silent_s = 0.0
            self._ticking = self._ticking or self._next_tick()
        self._unanswered.append((on_answer, give_up, len(packed)))
        self._unsent.append(packed)
        if len(self._unanswered) == 1 and on_answer is not ignore:
            self._flush()  # somebody waits for it, and it is likely to stay alone
        elif len(self._unsent) == 1:
            self._loop.call_soon(self._flush)

    async def drain(self) -> None:
        """Wait a moment for what is unanswered, such as the deletion of a reply."""
        if self.is_open and self._unanswered:
            done = self._loop.create_future()
            self.send(b"PING\r\n", done.set_result)
            await asyncio.wait([done], timeout=GRACE_S)

    def close(self, error: redis.RedisError | None = None) -> None:
        """Close it with no goodbye, which a silent server would never answer."""
        if self.is_closed:
            return
        self.is_closed, error = True, error or redis.ConnectionError("the client was closed")
        self._opening.cancel()
        if self._ticking:
            self._ticking.cancel()
        self._redis.abort()
        if self._stream:
            self._stream.transport.abort()
        while self._unanswered:
            self._unanswered.popleft()[0](copy(error))
            # Redis takes commands in order, so only the first can have been too large.
            if isinstance(error, ClosedOnLargeCommand):
                error = redis.ConnectionError(str(error))
        self.on_closed(error)

    def data_received(self, data: bytes) -> None:
        self._silent_s = 0.0
        self._reader.feed(data)
        while (answer := self._reader.gets()) is not False:
            if type(answer) is hiredis.PushNotification:
                self.on_push(answer)
            elif isinstance(answer, redis.RedisError) and (
                is_outage(answer := self._translate(answer))
                or isinstance(answer, redis.ConnectionError)
            ):
                self.close(answer)
                return
            else:
                self._unanswered.popleft()[0](answer)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.is_closed:
            cause = f"The connection to Redis was lost: {exc or 'closed by the server'}"
            self.close(self._translate(redis.ConnectionError(cause)))

    async def _open(self) -> None:
        try:
            await self._redis.connect()
            if not self.is_closed:
                self._stream = self._redis.hand_over(self)
        except redis.RedisError as error:
            self.close(error)
        finally:
            if self.is_closed:  # Python before 3.12 can drop the cancel
                self._redis.abort()
        self._flush()

    def _flush(self) -> None:
        if self._unsent and self.is_open and not self._stream.transport.is_closing():
            self._redis.follow_primary()
            self._stream.transport.write(b"".join(self._unsent))
            self._unsent = []

    def _translate(self, error: redis.RedisError) -> redis.RedisError:
        is_large = bool(self._unanswered) and self._unanswered[0][2] >= LARGE_COMMAND_BYTES
        translated: redis.RedisError = self._redis.translate(error, is_large)
        return translated

    def _next_tick(self) -> asyncio.TimerHandle:
        return self._loop.call_later(_TICK_S, self._tick, context=Context())

    def _tick(self) -> None:
        self._ticking = self._next_tick() if self._unanswered else None
        unwritten = self._stream.transport.get_write_buffer_size() if self._stream else 0
        self._silent_s = 0.0 if unwritten < self._unwritten else self._silent_s + _TICK_S
        self._unwritten = unwritten
        if self._unanswered and self._silent_s >= GRACE_S:
            give_up = min(each[1] for each in self._unanswered)
            is_gone = self.is_open and self._silent_s >= self._redis.socket_timeout
            if is_gone or time.monotonic() >= give_up:
                with deadline(give_up):
                    self.close(self._translate(redis.TimeoutError("Redis has not answered")))


def ignore(_answer: Any) -> None:
    """For an answer that matters to nobody."""
