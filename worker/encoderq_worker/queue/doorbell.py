"""Wakes an intake for a Celery message, since Redis cannot wait on a stream and a list at once."""

import threading
from functools import partial

import redis

from encoderq import keys
from encoderq.keys import Lane
from encoderq_worker.queue.link import Link
from encoderq_worker.threads import start_thread

_BLOCK_S = 2


class Doorbell:
    """It moves one message to the stream. The intake moves the rest, as it has room for them."""

    def __init__(self, link: Link, model: str, lane: Lane, stopping: threading.Event) -> None:
        self._link = link
        self._name = f"{model}.{lane}.doorbell"
        self._stopping = stopping
        self._ring = link.script("ring")
        self._armed = {name: threading.Event() for name in keys.celery_lists(model, lane)}
        self._keys = [keys.envelopes(model, lane), *self._armed]

    def start(self) -> None:
        for name in self._armed:
            start_thread(self._name, partial(self._watch, name))

    def arm(self) -> None:
        """The intake has emptied the lists, and is about to wait."""
        for armed in self._armed.values():
            if not armed.is_set():
                armed.set()

    def _watch(self, name: str) -> None:
        armed = self._armed[name]
        while armed.wait() and not self._stopping.is_set():
            armed.clear()
            if self._link.persist(partial(self._has_message, name), self._stopping):
                self._link.persist(self._move_one, self._stopping)

    def _has_message(self, name: str) -> bool:
        try:
            # Back to where it was, so that nothing is lost with this connection.
            return self._link.redis.blmove(name, name, _BLOCK_S, "RIGHT", "RIGHT") is not None
        except redis.ResponseError:
            # A full Redis refuses this. The intake still finds messages, each time its wait ends.
            return False

    def _move_one(self) -> None:
        if not self._stopping.is_set():
            self._ring(self._keys)
