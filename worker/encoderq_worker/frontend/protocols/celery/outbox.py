"""Writes workflows' messages to Redis, many in one round trip."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from encoderq.connection import lua
from encoderq.retries import LARGE_COMMAND_BYTES, CommandTooLarge
from encoderq_worker.broker.connection import Broker

_STEPS = lua("encoderq_worker.broker", "steps")


class KeyRefused(Exception):
    """A workflow's queue or chord has a key of another type, or one that our ACL user lacks."""


class Message(NamedTuple):
    key: str
    body: bytes


class Outbox:
    """Takes the messages that kombu would push. It sends each at once, unless it is collecting."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._thread = threading.local()

    @contextmanager
    def collecting(self) -> Iterator[list[Message]]:
        """What this thread puts meanwhile goes to the list, for the caller to `send`."""
        self._thread.collected = collected = list[Message]()
        try:
            yield collected
        finally:
            self._thread.collected = None

    def put(self, message: Message) -> None:
        if (collected := getattr(self._thread, "collected", None)) is not None:
            collected.append(message)
        elif error := self.send([message])[0]:
            raise error

    def send(self, messages: Sequence[Message]) -> list[Exception | None]:
        """Gives, for each, why Redis will never take it."""
        verdicts = in_batches(self._broker, partial(self._broker.redis.eval, _STEPS, 0), messages)
        return [
            verdict if isinstance(verdict, Exception) else None if verdict else KeyRefused()
            for verdict in verdicts
        ]


def in_batches(
    broker: Broker, script: Callable[..., Any], rows: Sequence[Sequence[Any]]
) -> list[Any]:
    """Calls a script that takes rows of arguments end to end, and gives a verdict for each row.

    A large row goes alone, and its verdict is `CommandTooLarge` if Redis refuses it.
    """
    batches: list[list[Sequence[Any]]] = []
    free_bytes = 0
    for row in rows:
        size = sum(16 + (len(word) if isinstance(word, str | bytes) else 0) for word in row)
        if size > free_bytes:
            batches.append([])
            free_bytes = LARGE_COMMAND_BYTES * 3 // 4
        batches[-1].append(row)
        free_bytes -= size
    verdicts: list[Any] = []
    for batch in batches:
        try:
            verdicts += broker.retry_forever(
                partial(script, *(word for row in batch for word in row))
            )
        except CommandTooLarge as error:
            verdicts += [error] * len(batch)
    return verdicts
