"""The link of `Client`."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import redis

from encoderq.connection import connect, unpooled
from encoderq.links import LONGEST_BLOCK_S, T


class BlockingLink:
    """It keeps its own idle connections, since redis-py's pool costs as much as a command does.

    They are in a plain list, so there is no lock for a fork to leave held.
    """

    def __init__(self, url: str) -> None:
        self._redis = connect(url)
        self._pid = os.getpid()
        # Each with the number of answers to `tell` that are still to be read from it.
        self._idle: list[tuple[Any, int]] = []

    async def ask(self, *command: Any) -> Any:
        return self._exchange(command)

    async def tell(self, *command: Any) -> None:
        connection, unread = self._take()
        with suppress(redis.RedisError):
            connection.send_command(*command)
            self._idle.append((connection, unread + 1))

    async def watch(self, key: str, seconds: float) -> bytes | None:
        # The timer is ours, since an idle Redis looks at its own only ten times a second.
        head: bytes | None = self._exchange(
            ("BLMOVE", key, key, "LEFT", "LEFT", LONGEST_BLOCK_S),
            seconds if seconds < LONGEST_BLOCK_S else None,
        )
        return head

    async def aside(self, work: Callable[[Any], T]) -> T:
        return work(self._redis)

    def leave(self, work: Callable[[Any], object]) -> None:
        with suppress(redis.RedisError):
            work(self._redis)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection, _ in idle:
            connection.disconnect()
        self._redis.close()

    def _take(self) -> tuple[Any, int]:
        if self._pid != os.getpid():
            self._idle = []  # they are the parent's
            self._pid = os.getpid()
        try:
            return self._idle.pop()
        except IndexError:
            return unpooled(self._redis), 0

    def _exchange(self, command: tuple[Any, ...], seconds: float | None = None) -> Any:
        connection, unread = self._take()
        was_open = connection.is_connected
        try:
            connection.send_command(*command)
            for _ in range(unread):
                with suppress(redis.ResponseError):
                    connection.read_response()
            if seconds is not None and not connection.can_read(seconds):
                connection.disconnect()
                return None
            answer = connection.read_response()
        except BaseException as error:
            connection.disconnect()
            # Servers and firewalls close idle connections, which is no outage.
            if was_open and isinstance(error, redis.ConnectionError):
                self._idle = []
                return self._exchange(command, seconds)
            raise
        self._idle.append((connection, 0))
        return answer
