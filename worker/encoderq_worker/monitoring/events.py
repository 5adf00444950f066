"""Celery's task events, for Flower. They hold sizes and codes, never texts or vectors."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from encoderq import keys
from encoderq_worker.engine.request import Progress
from encoderq_worker.frontend.context import Observer
from encoderq_worker.frontend.engine_client import progress_of
from encoderq_worker.frontend.protocols.celery.protocol import TASK_PREFIX
from encoderq_worker.frontend.protocols.celery.states import celery_failure, has_expired
from encoderq_worker.frontend.request import Request

Event = dict[str, Any]

# Flower shows its buttons only for a task that it knows of.
_ALWAYS_AFTER_S = 1.0
#: Flower keeps up with about this many a second.
MOST_UNSENT = 10_000
_NOTHING, _RECEIVED, _STARTED, _ENDED = range(4)


def task_name(request: Request) -> str:
    return TASK_PREFIX + (request.task or "unknown")


def sizes(request: Request) -> dict[str, Any]:
    """What is shown in place of a task's arguments."""
    return {"model": request.model, "lane": request.lane, "bytes": request.size}


class EventRecorder(Observer):
    """Makes a front end's events. The worker's `frontends` share a rate for quick successes."""

    def __init__(self, rate: float, frontends: int) -> None:
        self._rate = rate / frontends
        self._allowed = self._most_allowed = max(self._rate, min(rate, 1))
        self._lock = threading.Lock()
        self._unsent: deque[Event] = deque(maxlen=MOST_UNSENT)
        self._taken_at = time.monotonic()

    def resumed(self, requests: list[Request]) -> None:
        """Report these at once. Flower may know them already, so it must hear how they end."""
        with self._lock:
            for request in requests:
                self._unsent += _progress_events(request, {})

    def delayed(self, requests: list[Request]) -> None:
        self.resumed(requests)

    def answered(self, requests: list[Request]) -> None:
        with self._lock:
            for request in requests:
                is_slow = request.output.ended_at - request.claimed_at > _ALWAYS_AFTER_S
                if request.reported or request.failure or is_slow or self._is_sampled():
                    self._unsent += _progress_events(request, {})
                    self._unsent += _final_events(request)
                request.reported = _ENDED

    def take(self, held: list[Request], in_engine: Progress) -> list[Event]:
        """Give the events since the last call, with those of the requests that are still held."""
        now = time.monotonic()
        slow_before = now - _ALWAYS_AFTER_S
        with self._lock:
            earned = self._rate * (now - self._taken_at)
            self._allowed = min(self._allowed + earned, self._most_allowed)
            self._taken_at = now
            for request in held:
                if request.reported >= _STARTED or request.has_ended:
                    continue
                if request.reported or request.claimed_at < slow_before or self._is_sampled():
                    self._unsent += _progress_events(request, in_engine)
            events = list(self._unsent)
            self._unsent.clear()
        return events

    def _is_sampled(self) -> bool:
        if self._allowed < 1:
            return False
        self._allowed -= 1
        return True


def _progress_events(request: Request, in_engine: Progress) -> Iterator[Event]:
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
    if request.reported == _RECEIVED and (started_at := progress_of(request, in_engine)[1]):
        request.reported = _STARTED
        yield _event("started", request, started_at)


def _final_events(request: Request) -> Iterator[Event]:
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


def _event(kind: str, request: Request, at: float, **fields: Any) -> Event:
    return {"type": f"task-{kind}", "uuid": request.id, "timestamp": at, **fields}
