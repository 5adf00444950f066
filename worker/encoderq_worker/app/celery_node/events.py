"""Celery's task events, for Flower. They hold sizes and codes, never texts or vectors."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import redis
from celery import Celery
from celery.events import get_exchange
from celery.utils.time import utcoffset
from kombu.exceptions import OperationalError

from encoderq import keys
from encoderq_worker.frontend.context import Observer, WorkerContext
from encoderq_worker.frontend.protocols.celery.protocol import TASK_PREFIX
from encoderq_worker.frontend.protocols.celery.states import celery_failure, has_expired
from encoderq_worker.frontend.request import Request

Event = dict[str, Any]

_SEND_EVERY_S = 0.2
# Flower shows its buttons only for a task that it knows of.
_ALWAYS_AFTER_S = 1.0
# Flower keeps up with about this many a second.
_MOST_UNSENT = 10_000
# Under 1 MB, which every Redis takes.
_EVENTS_A_MESSAGE = 1000
_LONGEST_WAIT_S = 1.0
_NOTHING, _RECEIVED, _STARTED, _ENDED = range(4)


def task_name(request: Request) -> str:
    return TASK_PREFIX + (request.task or "unknown")


def sizes(request: Request) -> dict[str, Any]:
    """What is shown in place of a task's arguments."""
    return {"model": request.model, "lane": request.lane, "bytes": request.size}


class Events(Observer):
    def __init__(self, context: WorkerContext, app: Celery) -> None:
        self._context = context
        self._app = app
        self._rate = context.config.event_rate
        #: Replaced by the node, which hears `enable_events` and `disable_events`.
        self.is_enabled: Callable[[], bool] = lambda: True
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        self._unsent: deque[Event] = deque(maxlen=_MOST_UNSENT)
        self._allowed = self._rate
        self._connection = app.connection_for_write()

    def resumed(self, requests: list[Request]) -> None:
        """Report these at once. Flower may know them already, so it must hear how they end."""
        with self._lock:
            for request in requests:
                self._unsent += self._progress_events(request)

    def delayed(self, requests: list[Request]) -> None:
        self.resumed(requests)

    def answered(self, requests: list[Request]) -> None:
        with self._lock:
            for request in requests:
                is_slow = request.output.ended_at - request.claimed_at > _ALWAYS_AFTER_S
                if request.reported or request.failure or is_slow or self._is_sampled():
                    self._unsent += self._progress_events(request)
                    self._unsent += self._final_events(request)
                request.reported = _ENDED

    def run(self) -> None:
        while not self._context.broker.closed.wait(_SEND_EVERY_S):
            self._report_held()
            self.send()

    def send(self) -> None:
        """Publish the unsent events. An outage loses them, as it can lose stock Celery's."""
        if not self._sending.acquire(timeout=_LONGEST_WAIT_S):
            return
        try:
            with self._lock:
                events = list(self._unsent) if self.is_enabled() else []
                self._unsent.clear()
            with suppress(OperationalError, redis.RedisError):
                for first in range(0, len(events), _EVENTS_A_MESSAGE):
                    self._publish(events[first : first + _EVENTS_A_MESSAGE])
        finally:
            self._sending.release()

    def _report_held(self) -> None:
        slow_before = time.monotonic() - _ALWAYS_AFTER_S
        held = self._context.in_flight.snapshot()
        with self._lock:
            self._allowed = min(self._allowed + self._rate * _SEND_EVERY_S, self._rate)
            for request in held:
                if request.reported >= _STARTED or request.has_ended:
                    continue
                if request.reported or request.claimed_at < slow_before or self._is_sampled():
                    self._unsent += self._progress_events(request)

    def _is_sampled(self) -> bool:
        if self._allowed < 1:
            return False
        self._allowed -= 1
        return True

    def _progress_events(self, request: Request) -> Iterator[Event]:
        if request.id and request.reported == _NOTHING:
            request.reported = _RECEIVED
            envelope = request.envelope
            yield _event(
                "received",
                request,
                request.claimed_at,
                name=task_name(request),
                args="()",
                kwargs=repr(sizes(request)),
                routing_key=keys.celery_queue(request.model),
                root_id=envelope and envelope.root_id,
                parent_id=envelope and envelope.parent_id,
                retries=0,
            )
        if request.reported == _RECEIVED and (started_at := self._context.progress(request)[1]):
            request.reported = _STARTED
            yield _event("started", request, started_at)

    def _final_events(self, request: Request) -> Iterator[Event]:
        now, output = time.monotonic(), request.output
        if request.failure is None:
            runtime = output.ended_at - (output.started_at or output.ended_at)
            result = {"texts": len(output.lengths), "tokens": sum(output.lengths)}
            yield _event("succeeded", request, now, runtime=runtime, result=repr(result))
        elif request.id:
            state, error = celery_failure(request)
            if state == "REVOKED":
                ran, expired = bool(output.started_at), has_expired(request)
                yield _event("revoked", request, now, terminated=ran, signum=None, expired=expired)
            else:
                # Not the message, which can quote the name of a field.
                exception = f"{type(error).__name__}({request.failure.code!r})"
                yield _event("failed", request, now, exception=exception, traceback=None)

    def _publish(self, events: list[Event]) -> None:
        to_wall_clock, name = time.time() - time.monotonic(), self._context.name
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


def _event(kind: str, request: Request, at: float, **fields: Any) -> Event:
    return {"type": f"task-{kind}", "uuid": request.id, "timestamp": at, **fields}
