"""Waits for many replies with one connection, by looking for all of them in turn."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import redis

from encoderq.connection import lua

_SCRIPT = lua("encoderq", "arrived")
_KEYS_A_CALL = 1000
_SHORTEST_PAUSE_S = 0.002


async def arrived(execute: Callable[..., Awaitable[Any]], keys: Sequence[str]) -> list[int]:
    """The places of the keys that exist."""
    places: list[int] = []
    for first in range(0, len(keys), _KEYS_A_CALL):
        some = keys[first : first + _KEYS_A_CALL]
        places += [first + place for place in await execute("EVAL", _SCRIPT, len(some), *some)]
    return places


class ReplyPoller:
    def __init__(self, execute: Callable[..., Awaitable[Any]]) -> None:
        self._execute = execute
        self._waiting: dict[asyncio.Event, str] = {}
        self._looking: asyncio.Task[None] | None = None

    async def wait(self, key: str, seconds: float) -> bool:
        """Whether the key is worth reading."""
        event = asyncio.Event()
        self._waiting[event] = key
        if self._looking is None or self._looking.done():
            self._looking = asyncio.create_task(self._look())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()
            return event.is_set()
        finally:
            del self._waiting[event]

    async def close(self) -> None:
        if self._looking:
            self._looking.cancel()
            await asyncio.wait([self._looking])

    async def _look(self) -> None:
        while self._waiting:
            start, events = time.monotonic(), list(self._waiting)
            try:
                places = await arrived(self._execute, list(self._waiting.values()))
            except redis.RedisError:
                places = list(range(len(events)))  # each then meets the error itself
            for place in places:
                events[place].set()
            # The more that wait, the longer the pause, so that Redis has time for other work.
            await asyncio.sleep(max(time.monotonic() - start, _SHORTEST_PAUSE_S))
