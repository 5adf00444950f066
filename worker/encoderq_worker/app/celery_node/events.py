"""Publishes the front ends' task events, as those of one Celery worker."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import redis
from celery import Celery
from celery.events import get_exchange
from celery.utils.time import utcoffset
from kombu.exceptions import OperationalError

from encoderq_worker.app.worker import Worker
from encoderq_worker.monitoring.events import Event

_SEND_EVERY_S = 0.2
# Under 1 MB, which every Redis takes.
_EVENTS_A_MESSAGE = 1000
_LONGEST_WAIT_S = 1.0


class Events:
    def __init__(self, worker: Worker, app: Celery) -> None:
        self._worker = worker
        self._app = app
        #: Replaced by the node, which hears `enable_events` and `disable_events`.
        self.is_enabled: Callable[[], bool] = lambda: True
        self._sending = threading.Lock()
        self._unsent = worker.totals.events
        self._connection = app.connection_for_write()

    def run(self) -> None:
        while not self._worker.broker.closed.wait(_SEND_EVERY_S):
            self.send()

    def send(self) -> None:
        """Publish the unsent events. An outage loses them, as it can lose stock Celery's."""
        if not self._sending.acquire(timeout=_LONGEST_WAIT_S):
            return
        try:
            events = [self._unsent.popleft() for _ in range(len(self._unsent))]
            if not self.is_enabled():
                return
            with suppress(OperationalError, redis.RedisError):
                for first in range(0, len(events), _EVENTS_A_MESSAGE):
                    self._publish(events[first : first + _EVENTS_A_MESSAGE])
        finally:
            self._sending.release()

    def _publish(self, events: list[Event]) -> None:
        to_wall_clock, name = time.time() - time.monotonic(), self._worker.name
        origin = {"hostname": name, "pid": os.getpid(), "utcoffset": utcoffset()}
        for event in events:
            event.update(origin, clock=self._app.clock.forward())
            event["timestamp"] += to_wall_clock
        exchange = get_exchange(self._connection)
        self._connection.Producer().publish(
            events,
            exchange=exchange.name,
            routing_key="task.multi",
            declare=[exchange],
            serializer="json",
            headers={"hostname": name},
        )
