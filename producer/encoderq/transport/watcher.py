"""Waits for any number of replies on one connection.

Redis's client tracking tells a connection when a key that it has read changes. So a reply that is
not there yet costs nothing until it comes, and stays under its own key until it has arrived whole.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from functools import partial
from typing import Any

import redis

from encoderq.connection import lua
from encoderq.connection_classes import pack
from encoderq.transport import LONGEST_BLOCK_S, checked
from encoderq.transport.pipelined import PipelinedConnection

_ARRIVED = lua("encoderq", "arrived")
_KEYS_A_CALL = 1000
_SHORTEST_PAUSE_S = 0.002
# This writes nothing, but a Redis that is full, or no longer the primary, refuses it.
_PROBE = ("SET", "encoderq:nothing", "", "XX")
# Redis remembers a tracked key until it is written, so no other read may be tracked.
_TRACK_NEXT = pack([("CLIENT", "CACHING", "YES")])

Waiter = asyncio.Future[Any]


async def arrived(execute: Callable[..., Awaitable[Any]], keys: Sequence[str | bytes]) -> list[int]:
    """The places of the keys that exist."""
    places: list[int] = []
    for first in range(0, len(keys), _KEYS_A_CALL):
        some = keys[first : first + _KEYS_A_CALL]
        places += [first + place for place in await execute("EVAL", _ARRIVED, len(some), *some)]
    return places


def settle(waiter: Waiter, answer: Any) -> None:
    if not waiter.done():
        waiter.set_result(answer)


class ReplyWatcher:
    """Watches lists through a connection, which other commands may use too.

    If the server, or a proxy before it, has no client tracking, it polls for all of them at once.
    """

    def __init__(self, connection: PipelinedConnection) -> None:
        self.connection = connection
        self._waiters: dict[bytes, list[Waiter]] = {}
        self._is_tracking = True
        self._attending: asyncio.Task[None] | None = None
        connection.on_push, connection.on_closed = self._on_push, self._end_all
        for command in [("HELLO", 3), ("CLIENT", "TRACKING", "ON", "OPTIN")]:
            connection.send(pack([command]), self._note_refusal)

    def add(self, key: bytes, waiter: Waiter) -> None:
        """Settle `waiter` with the list's head or with an error; or with None, to look again."""
        self._waiters.setdefault(key, []).append(waiter)
        if self._is_tracking:
            self.connection.send(_TRACK_NEXT, self._note_refusal)
        self.connection.send(_head(key), partial(_settle_if_there, waiter))
        if self._attending is None:
            self._attending = Context().run(asyncio.create_task, self._attend())

    def remove(self, key: bytes, waiter: Waiter) -> None:
        if waiter in (waiters := self._waiters.get(key, [])):
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[key]

    def _note_refusal(self, answer: Any) -> None:
        if self._is_tracking and isinstance(answer, redis.ResponseError):
            self._is_tracking = False
            self._end_all(None)

    def _on_push(self, message: list[Any]) -> None:
        if message[0] == b"invalidate":
            # It names no keys after a flush of the database.
            self._read(list(self._waiters) if message[1] is None else message[1])

    def _read(self, keys: list[bytes]) -> None:
        for key in keys:
            for waiter in self._waiters.pop(key, ()):
                self.connection.send(_head(key), partial(settle, waiter))

    def _end_all(self, _why: object) -> None:
        """Have every waiter look again. Each then meets an outage itself, if there is one."""
        waiters, self._waiters = self._waiters, {}
        for several in waiters.values():
            for waiter in several:
                settle(waiter, None)
        if self._attending:
            self._attending.cancel()
            self._attending = None

    async def _attend(self) -> None:
        """While any wait, make sure that Redis is there; and poll, if that is needed."""
        probe_at = time.monotonic() + LONGEST_BLOCK_S
        while self._waiters:
            await asyncio.sleep(LONGEST_BLOCK_S if self._is_tracking else await self._poll())
            if self._waiters and time.monotonic() >= probe_at:
                probe_at = time.monotonic() + LONGEST_BLOCK_S / 2
                self.connection.send(pack([_PROBE]), self._note_probe)
        self._attending = None

    def _note_probe(self, answer: Any) -> None:
        # One waiter is enough to free what memory the client can.
        if isinstance(answer, redis.OutOfMemoryError) and self._waiters:
            settle(next(iter(self._waiters.values()))[0], answer)

    async def _poll(self) -> float:
        """Gives the pause to make: the more that wait, the longer, so Redis can do other work."""

        async def execute(*command: Any) -> Any:
            answer = asyncio.get_running_loop().create_future()
            self.connection.send(pack([command]), partial(settle, answer))
            return checked([await answer])[0]

        start, keys = time.monotonic(), list(self._waiters)
        try:
            self._read([keys[place] for place in await arrived(execute, keys)])
        except redis.RedisError:
            self._read(keys)  # each then meets the error itself
        return max(time.monotonic() - start, _SHORTEST_PAUSE_S)


def _settle_if_there(waiter: Waiter, head: Any) -> None:
    if head is not None:
        settle(waiter, head)


def _head(key: bytes) -> bytes:
    return b"*3\r\n$6\r\nLINDEX\r\n$%d\r\n%b\r\n$1\r\n0\r\n" % (len(key), key)
