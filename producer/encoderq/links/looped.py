"""The link of `AsyncClient`."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import redis
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from encoderq.connection import SOCKET_TIMEOUT_S, connect
from encoderq.links import LONGEST_BLOCK_S, T
from encoderq.links.crowd import Crowd

# However many requests are open, these bound the connections that one event loop holds.
_MOST_ASKING = 16
_MOST_BLOCKED = 64
_THREADS = 2


class LoopedLink:
    """Connections belong to one event loop, so each loop that uses the link has its own."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._redis = connect(url)
        self._loops: dict[asyncio.AbstractEventLoop, _OnLoop] = {}

    async def ask(self, *command: Any) -> Any:
        return await self._here().ask(*command)

    async def tell(self, *command: Any) -> None:
        with suppress(redis.RedisError):
            await self.ask(*command)

    async def watch(self, key: str, seconds: float) -> bytes | None:
        head: bytes | None = await self._here().watch(key, seconds)
        return head

    async def aside(self, work: Callable[[Any], T]) -> T:
        return await asyncio.wrap_future(self._here().threads.submit(work, self._redis))

    def leave(self, work: Callable[[Any], object]) -> None:
        # A thread outlives a cancelled task and its loop, and Python waits for it before it exits.
        self._here().threads.submit(work, self._redis)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        if here := self._loops.pop(asyncio.get_running_loop(), None):
            await here.close()
        if not self._loops:
            self._redis.close()

    def _here(self) -> "_OnLoop":
        loop = asyncio.get_running_loop()
        if loop not in self._loops:
            for ended in filter(lambda other: other.is_closed(), list(self._loops)):
                self._loops.pop(ended, None)
            self._loops[loop] = _OnLoop(self._url)
        return self._loops[loop]


class _OnLoop:
    def __init__(self, url: str) -> None:
        self.threads = ThreadPoolExecutor(_THREADS, "encoderq")
        self._pool: Any = redis.asyncio.ConnectionPool.from_url(
            url,
            protocol=2,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=SOCKET_TIMEOUT_S,
            socket_connect_timeout=SOCKET_TIMEOUT_S,
        )
        self._idle: list[Any] = []
        self._asking = asyncio.Semaphore(_MOST_ASKING)
        self._blocked = asyncio.Semaphore(_MOST_BLOCKED)
        self._crowd = Crowd(self.ask)

    async def ask(self, *command: Any) -> Any:
        async with self._asking:
            return await self._exchange(command)

    async def watch(self, key: str, seconds: float) -> Any:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds if seconds < LONGEST_BLOCK_S else None):
                if self._blocked.locked():
                    is_there = await self._crowd.wait(key, LONGEST_BLOCK_S)
                    return await self.ask("LINDEX", key, 0) if is_there else None
                async with self._blocked:
                    command = ("BLMOVE", key, key, "LEFT", "LEFT", LONGEST_BLOCK_S)
                    return await self._exchange(command)
        return None

    async def close(self) -> None:
        await self._crowd.close()
        await asyncio.to_thread(self.threads.shutdown)
        while self._idle:
            await self._idle.pop().disconnect()

    async def _exchange(self, command: tuple[Any, ...]) -> Any:
        was_open = bool(self._idle)
        connection = self._idle.pop() if was_open else self._pool.make_connection()
        try:
            await connection.send_command(*command)
            answer = await connection.read_response()
        except BaseException as error:
            await connection.disconnect(nowait=True)
            # Servers and firewalls close idle connections, which is no outage.
            if was_open and isinstance(error, redis.ConnectionError):
                return await self._exchange(command)
            raise
        self._idle.append(connection)
        return answer
