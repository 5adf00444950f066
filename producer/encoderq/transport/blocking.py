"""The transport of `Client`."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import redis

from encoderq.connection_classes import Command
from encoderq.transport import LONGEST_BLOCK_S, Transport, checked


class BlockingTransport(Transport):
    """Talks to Redis by blocking. It keeps idle connections itself: redis-py's pool is too slow.

    They are in a plain list, so there is no lock for a fork to leave held.
    """

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._pid = os.getpid()
        # Each with the number of answers to `send` that are still to be read from it.
        self._idle: list[tuple[Any, int]] = []

    async def execute_all(self, commands: list[Command]) -> list[Any]:
        return checked(self._exchange(commands))

    async def send(self, *command: Any) -> None:
        connection, unread = self._take()
        with suppress(redis.RedisError):
            connection.send_all([command])
            self._idle.append((connection, unread + 1))

    async def watch(self, key: str, seconds: float) -> bytes | None:
        # The timer is ours, since an idle Redis looks at its own only ten times a second.
        answers = self._exchange(
            [("BLMOVE", key, key, "LEFT", "LEFT", LONGEST_BLOCK_S)],
            seconds if seconds < LONGEST_BLOCK_S else None,
        )
        head: bytes | None = checked(answers)[0]
        return head

    def run_detached(self, work: Callable[[Any], object]) -> None:
        self._tidy(work)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self._close_idle()

    def _close_idle(self) -> None:
        idle, self._idle = self._idle, []
        for connection, _ in idle:
            connection.disconnect()
        self._close_pools()

    def _take(self) -> tuple[Any, int]:
        if self._pid != os.getpid():
            self._idle = []  # they are the parent's
            self._pid = os.getpid()
        try:
            return self._idle.pop()
        except IndexError:
            return self._target.connection(), 0

    def _exchange(self, commands: list[Command], seconds: float | None = None) -> list[Any]:
        connection, unread = self._take()
        was_open = connection.is_connected
        try:
            connection.send_all(commands)
            for _ in range(unread):
                connection.read_answer()
            if seconds is not None and not connection.can_read(seconds):
                connection.disconnect()
                return [None]
            answers = [connection.read_answer() for _ in commands]
        except BaseException as error:
            connection.disconnect()
            # Servers and firewalls close idle connections, which is no outage.
            if was_open and isinstance(error, redis.ConnectionError):
                self._idle = []
                return self._exchange(commands, seconds)
            raise
        self._idle.append((connection, 0))
        return answers
