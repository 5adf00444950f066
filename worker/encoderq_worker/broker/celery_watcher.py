"""Wakes a consumer that waits on its streams, when a message comes to one of Celery's lists."""

import threading
from functools import partial

import redis

from encoderq import keys
from encoderq.keys import Lane
from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.threads import start_thread

_BLOCK_S = 3


class CeleryQueueWatcher:
    """Wakes a consumer for a Celery message, by moving that one message to the stream.

    Redis cannot wait on a stream and a list at once. The consumer moves the rest as it claims.
    """

    def __init__(self, broker: Broker, model: str, lane: Lane, stopping: threading.Event) -> None:
        self._broker = broker
        self._name = f"{model}.{lane}.celery-watcher"
        self._stopping = stopping
        self._notify = broker.script("notify")
        self._armed = {name: threading.Event() for name in keys.celery_lists(model, lane)}
        self._keys = [keys.envelopes(model, lane), *self._armed]

    def start(self) -> None:
        for name in self._armed:
            start_thread(self._name, partial(self._watch, name))

    def arm(self) -> None:
        """Start watching, since the consumer has emptied the lists and is about to wait."""
        for armed in self._armed.values():
            if not armed.is_set():
                armed.set()

    def _watch(self, name: str) -> None:
        armed = self._armed[name]
        while armed.wait():
            armed.clear()
            if self._stopping.is_set():
                return
            if self._broker.retry_forever(partial(self._has_message, name), self._stopping):
                self._broker.retry_forever(self._move_one, self._stopping)

    def _has_message(self, name: str) -> bool:
        try:
            # Back to where it was, so that nothing is lost with this connection.
            return self._broker.redis.blmove(name, name, _BLOCK_S, "RIGHT", "RIGHT") is not None
        except redis.ResponseError:
            # A full Redis refuses this. The consumer still finds messages, each time its wait ends.
            return False

    def _move_one(self) -> None:
        if not self._stopping.is_set():
            self._notify(self._keys)
