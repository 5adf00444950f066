"""The transport of `AsyncClient`."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import redis

from encoderq.connection import RedisTarget
from encoderq.connection_classes import DEADLINE, Command, pack
from encoderq.retries import LARGE_COMMAND_BYTES
from encoderq.transport import LONGEST_BLOCK_S, Transport, checked
from encoderq.transport.pipelined import PipelinedConnection, ignore
from encoderq.transport.watcher import ReplyWatcher, settle

_MOST_FOR_SLOW_COMMANDS = 16
_THREADS = 2


class AsyncTransport(Transport):
    """Talks to Redis on asyncio. All of an event loop's requests share one connection."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._loops: dict[asyncio.AbstractEventLoop, _Connections] = {}

    async def execute_all(self, commands: list[Command]) -> list[Any]:
        here, packed = self._here(), [pack([command]) for command in commands]
        # A large command, or one that is followed by WAIT, would hold up all that come behind it.
        is_slow = len(packed) > 1 or len(packed[0]) >= LARGE_COMMAND_BYTES
        while True:
            connection = here.for_slow_command() if is_slow else here.shared().connection
            was_open, futures = connection.is_open, [here.loop.create_future() for _ in packed]
            for command, future in zip(packed, futures, strict=True):
                connection.send(command, partial(settle, future), DEADLINE.get())
            answers = [await future for future in futures]
            # Servers and firewalls close idle connections, which is no outage.
            if not (was_open and isinstance(answers[-1], redis.ConnectionError)):
                return checked(answers)
            here = self._here()
            here.close_idle()

    async def send(self, *command: Any) -> None:
        self._here().shared().connection.send(pack([command]), ignore)

    async def watch(self, key: str, seconds: float) -> bytes | None:
        here, name = self._here(), key.encode()
        waiter, watcher = here.loop.create_future(), None
        timer = here.loop.call_later(seconds, settle, waiter, None)
        # One waiter may block, which spares a lone request the round trip that tracking takes.
        if len(blocking := here.blocking()):
            (watcher := here.shared()).add(name, waiter)
        else:
            command = ("BLMOVE", name, name, "LEFT", "LEFT", LONGEST_BLOCK_S)
            blocking.send(pack([command]), partial(settle, waiter))
        was_open = watcher is not None or blocking.is_open
        try:
            answer = await waiter
        finally:
            timer.cancel()
            if watcher:
                watcher.remove(name, waiter)
        if was_open and isinstance(answer, redis.ConnectionError):
            return None
        head: bytes | None = checked([answer])[0]
        return head

    def run_detached(self, work: Callable[[Any], object]) -> None:
        # A thread outlives a cancelled task and its loop, and Python waits for it before it exits.
        self._here().threads.submit(self._tidy, work)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        if here := self._loops.pop(asyncio.get_running_loop(), None):
            await here.close()
            await asyncio.to_thread(here.threads.shutdown)
        if not self._loops:
            self._close_pools()

    def _close_idle(self) -> None:
        self._here().close_idle()
        self._close_pools()

    def _here(self) -> "_Connections":
        loop = asyncio.get_running_loop()
        if loop not in self._loops:
            for ended in filter(lambda other: other.is_closed(), list(self._loops)):
                self._loops.pop(ended, None)
            self._loops[loop] = _Connections(self._target)
        return self._loops[loop]


class _Connections:
    """One event loop's connections. Each is opened when it is first needed, or has been closed."""

    def __init__(self, target: RedisTarget) -> None:
        self.loop = asyncio.get_running_loop()
        self.threads = ThreadPoolExecutor(_THREADS, "encoderq")
        self._target = target
        self._shared: ReplyWatcher | None = None
        self._blocking: PipelinedConnection | None = None
        self._slow: list[PipelinedConnection] = []
        # A loop tells nobody of its end, but it does close the generators that were started on it.
        self._lifetime = self._close_with_the_loop()
        with suppress(StopIteration):
            self._lifetime.asend(None).send(None)

    def shared(self) -> ReplyWatcher:
        if self._shared is None or self._shared.connection.is_closed:
            self._shared = ReplyWatcher(PipelinedConnection(self._target))
        return self._shared

    def blocking(self) -> PipelinedConnection:
        if self._blocking is None or self._blocking.is_closed:
            self._blocking = PipelinedConnection(self._target)
        return self._blocking

    def for_slow_command(self) -> PipelinedConnection:
        self._slow = [each for each in self._slow if not each.is_closed]
        if all(map(len, self._slow)) and len(self._slow) < _MOST_FOR_SLOW_COMMANDS:
            self._slow.append(PipelinedConnection(self._target))
        return min(self._slow, key=len)

    def close_idle(self) -> None:
        for connection in self._all():
            if not len(connection):
                connection.close()

    async def close(self) -> None:
        await self._lifetime.aclose()

    def _all(self) -> list[PipelinedConnection]:
        shared = self._shared.connection if self._shared else None
        return [each for each in (shared, self._blocking, *self._slow) if each is not None]

    async def _close_with_the_loop(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if self._shared:
                await self._shared.connection.drain()
            for connection in self._all():
                connection.close()
            await asyncio.sleep(0)  # transports close their sockets in the loop's next turn
