"""The transport of `AsyncClient`."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import redis

from encoderq.connection import RedisTarget
from encoderq.transport import GRACE_S, LONGEST_BLOCK_S, Command, T, Transport, checked
from encoderq.transport.poller import ReplyPoller

# However many requests are open, these bound the connections that one event loop holds.
_MOST_EXECUTING = 16
_MOST_BLOCKED = 64
_THREADS = 2
# A timer that is this late shows a busy event loop, which may not have read Redis's answers yet.
_LATE_S = 0.05


class AsyncTransport(Transport):
    """Talks to Redis on asyncio, with connections of its own for each event loop."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._loops: dict[asyncio.AbstractEventLoop, _OnLoop] = {}

    async def execute_all(self, commands: list[Command]) -> list[Any]:
        return await self._here().execute_all(commands)

    async def send(self, *command: Any) -> None:
        with suppress(redis.RedisError):
            await self.execute(*command)

    async def watch(self, key: str, seconds: float) -> bytes | None:
        head: bytes | None = await self._here().watch(key, seconds)
        return head

    async def run_sync(self, work: Callable[[Any], T]) -> T:
        return await asyncio.wrap_future(self._here().threads.submit(work, self._redis))

    def run_detached(self, work: Callable[[Any], object]) -> None:
        # A thread outlives a cancelled task and its loop, and Python waits for it before it exits.
        self._here().threads.submit(self._tidy, work)

    async def until(self, give_up: float, attempt: Awaitable[T]) -> T:
        try:
            return await self._here().until(give_up, attempt)
        except TimeoutError:
            await self._here().close_idle()  # the others may be as silent
            self._close_pools()
            raise redis.TimeoutError("Redis has not answered") from None

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        if here := self._loops.pop(asyncio.get_running_loop(), None):
            await here.close()
            await asyncio.to_thread(here.threads.shutdown)
        if not self._loops:
            self._close_pools()

    def _here(self) -> "_OnLoop":
        loop = asyncio.get_running_loop()
        if loop not in self._loops:
            for ended in filter(lambda other: other.is_closed(), list(self._loops)):
                self._loops.pop(ended, None)
            self._loops[loop] = _OnLoop(self._target)
        return self._loops[loop]


class _OnLoop:
    def __init__(self, target: RedisTarget) -> None:
        self.threads = ThreadPoolExecutor(_THREADS, "encoderq")
        self._target = target
        self._idle: list[Any] = []
        self._executing = asyncio.Semaphore(_MOST_EXECUTING)
        self._blocked = asyncio.Semaphore(_MOST_BLOCKED)
        self._poller = ReplyPoller(self.execute)
        # When each waiting task sent its commands, and when any answer last came.
        self._sent_at: dict[asyncio.Task[Any] | None, float] = {}
        self._answered_at = 0.0
        # A loop tells nobody of its end, but it does close the generators that were started on it.
        self._lifetime = self._close_with_the_loop()
        with suppress(StopIteration):
            self._lifetime.asend(None).send(None)

    async def execute(self, *command: Any) -> Any:
        return (await self.execute_all([command]))[0]

    async def execute_all(self, commands: list[Command]) -> list[Any]:
        async with self._executing:
            return checked(await self._exchange(commands))

    async def watch(self, key: str, seconds: float) -> Any:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds if seconds < LONGEST_BLOCK_S else None):
                if self._blocked.locked():
                    is_there = await self._poller.wait(key, LONGEST_BLOCK_S)
                    return await self.execute("LINDEX", key, 0) if is_there else None
                async with self._blocked:
                    command = ("BLMOVE", key, key, "LEFT", "LEFT", LONGEST_BLOCK_S)
                    return checked(await self._exchange([command]))[0]
        return None

    async def until(self, give_up: float, attempt: Awaitable[T]) -> T:
        """Time spent behind this loop's other tasks is not Redis's silence, and does not count."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        timer: asyncio.TimerHandle

        def expire(due: float) -> None:
            nonlocal timer
            now = time.monotonic()
            silent_from = self._sent_at.get(task, self._answered_at)
            left_s = max(silent_from + GRACE_S - now, _LATE_S if now > due + _LATE_S else 0)
            if left_s > 0:
                timer = loop.call_later(left_s, expire, now + left_s)
            else:
                timeout.reschedule(0)

        async with asyncio.timeout(None) as timeout:
            timer = loop.call_later(give_up - time.monotonic(), expire, give_up)
            try:
                return await attempt
            finally:
                timer.cancel()

    async def close(self) -> None:
        await self._lifetime.aclose()

    async def close_idle(self) -> None:
        while self._idle:
            await self._idle.pop().abort()

    async def _close_with_the_loop(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            await self._poller.close()
            await self.close_idle()
            await asyncio.sleep(0)  # transports close their sockets in the loop's next turn

    async def _exchange(self, commands: list[Command]) -> list[Any]:
        was_open = bool(self._idle)
        connection = self._idle.pop() if was_open else self._target.async_connection()
        self._sent_at[task := asyncio.current_task()] = time.monotonic()
        try:
            for command in commands:
                await connection.send_command(*command)
            answers = [await connection.read_answer() for _ in commands]
        except BaseException as error:
            await connection.abort()
            # Servers and firewalls close idle connections, which is no outage.
            if was_open and isinstance(error, redis.ConnectionError):
                await self.close_idle()
                return await self._exchange(commands)
            raise
        finally:
            self._sent_at.pop(task, None)
        self._answered_at = time.monotonic()
        self._idle.append(connection)
        return answers
