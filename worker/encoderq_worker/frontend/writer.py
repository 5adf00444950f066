"""Commits one lane's outcomes, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Protocol

import structlog

from encoderq.retries import LARGE_COMMAND_BYTES, CommandTooLarge
from encoderq_worker.core.errors import Fault, cancelled, timed_out
from encoderq_worker.engine.request import Request
from encoderq_worker.frontend import bulk_pause
from encoderq_worker.frontend.committer import LATE, LOST, WRITTEN, Committer
from encoderq_worker.frontend.context import Host
from encoderq_worker.frontend.protocols.base import Door, Outcome

log = structlog.get_logger()

# Redis does nothing else during a call, so each is kept short.
_OUTCOMES_A_CALL = 512
_BYTES_A_CALL = 4 << 20


class Sequel(Protocol):
    def follow(
        self, bodies: dict[Request, bytes | None], done: Callable[[list[Request]], None]
    ) -> None:
        """Do what comes after kept entries' results. A body is None if one was stored before."""


class Finisher:
    def __init__(
        self,
        host: Host,
        doors: Mapping[str, Door],
        sequel: Sequel,
        release: Callable[[list[Request]], None],
    ) -> None:
        """`release` gets the requests that we are done with, whoever answered them."""
        self._host = host
        self._doors = doors
        self._sequel = sequel
        self._release = release
        self._committer = Committer(host)
        self._pause = bulk_pause.BulkPause(host)
        self._bytes_a_call = _BYTES_A_CALL
        self._ended: SimpleQueue[list[Request]] = SimpleQueue()

    def put(self, requests: list[Request]) -> None:
        self._ended.put(requests)

    def run(self) -> None:
        # So that the first reply does not wait for a connection, and for Redis to load the script.
        self._host.link.persist(lambda: self._committer.commit({}))
        while not self._host.link.closed.is_set():
            self._commit_what_has_ended()

    def _commit_what_has_ended(self) -> None:
        requests = self._pause.end_unwanted()
        with suppress(Empty):
            requests += self._ended.get(not requests, bulk_pause.RETRY_S if self._pause else None)
        for _ in range(self._ended.qsize()):
            requests += self._ended.get()
        outcomes = ((request, self._outcome(request)) for request in requests)
        self._commit_all(each for each in outcomes if self._pause.admits(*each))
        while released := self._pause.release():
            self._commit_all(released.items())

    def _commit_all(self, outcomes: Iterable[tuple[Request, Outcome]]) -> None:
        for call in self._calls(outcomes):
            try:
                verdicts = self._host.link.persist(partial(self._committer.commit, call))
            except CommandTooLarge as error:
                self._commit_in_parts(call, error)
            else:
                self._apply(call, verdicts)

    def _calls(
        self, outcomes: Iterable[tuple[Request, Outcome]]
    ) -> Iterator[dict[Request, Outcome]]:
        call: dict[Request, Outcome] = {}
        size = 0
        for request, outcome in outcomes:
            size += len(outcome.body)
            if call and (len(call) == _OUTCOMES_A_CALL or size > self._bytes_a_call):
                yield call
                call, size = {}, len(outcome.body)
            call[request] = outcome
        if call:
            yield call

    def _commit_in_parts(self, call: dict[Request, Outcome], error: CommandTooLarge) -> None:
        """A reply that Redis refuses even alone becomes an error."""
        if len(call) > 1:
            self._bytes_a_call = min(self._bytes_a_call, LARGE_COMMAND_BYTES) * 3 // 4
            self._commit_all(call.items())
            return
        ((request, outcome),) = call.items()
        message = f"the reply has {len(outcome.body)} bytes, and {error}"
        log.warning(message, id=request.id)
        request.end(Fault("too_large", f"{message}; send fewer texts at a time"))
        self.put([request])

    def _outcome(self, request: Request) -> Outcome:
        if request.set_aside:
            log.warning("an entry is set aside", entry=request.origin[:2], why=request.set_aside)
        if not request.id:
            return Outcome("none")
        door = self._doors[request.origin.stream]
        try:
            return door.outcome(request)
        except Fault as fault:
            request.end(fault.with_traceback(None))
        except Exception:
            log.exception("a result could not be encoded", id=request.id)
            request.end(Fault("engine_error", "the worker failed to encode the result"))
        return door.outcome(request)

    def _apply(self, call: dict[Request, Outcome], verdicts: list[int | bytes]) -> None:
        done, answered, late = [], [], []
        kept: dict[Request, bytes | None] = {}
        for (request, outcome), verdict in zip(call.items(), verdicts, strict=True):
            if verdict == LATE:
                request.end(timed_out())
                late.append(request)
                continue
            request.outputs = {}
            if type(verdict) is bytes:
                _adopt(request, verdict)
            if verdict != LOST and outcome.kind == "keep":
                request.set_aside = ""
                kept[request] = outcome.body if verdict == WRITTEN else None
                continue
            done.append(request)
            if verdict != LOST:
                answered.append(request)
        if kept:
            self._sequel.follow(kept, self.put)
        # In this order, so that a drained worker has nothing left to tell.
        self._host.observers.answered(answered)
        self._release(done)
        if late:
            self.put(late)


def _adopt(request: Request, stored_state: bytes) -> None:
    """The state that was stored first is the request's outcome, also for events and metrics."""
    if stored_state == b"SUCCESS":
        request.fault = None
    elif stored_state == b"REVOKED":
        request.fault = cancelled()
    else:
        request.fault = request.fault or Fault("engine_error", "a failure was stored before")
