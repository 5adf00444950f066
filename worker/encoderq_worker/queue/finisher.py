"""Commits one lane's outcomes, a batch at a time."""

from collections.abc import Callable, Iterator, Mapping
from queue import SimpleQueue
from typing import Protocol

import structlog

from encoderq_worker.errors import Fault, cancelled, timed_out
from encoderq_worker.queue.committer import LATE, LOST, WRITTEN, Committer
from encoderq_worker.queue.door import Door, Outcome
from encoderq_worker.queue.host import Host
from encoderq_worker.request import Request

log = structlog.get_logger()

# Redis does nothing else during a call, so each is kept short.
_OUTCOMES_A_CALL = 512
_BYTES_A_CALL = 4 << 20


class Sequel(Protocol):
    def follow(self, request: Request, body: bytes | None, done: Callable[[], None]) -> None:
        """Do what comes after a kept entry's result. `body` is None if one was stored before."""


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
        self._ended: SimpleQueue[list[Request]] = SimpleQueue()

    def put(self, requests: list[Request]) -> None:
        self._ended.put(requests)

    def run(self) -> None:
        while True:
            self._commit_what_has_ended()

    def _commit_what_has_ended(self) -> None:
        requests = self._ended.get()
        for _ in range(self._ended.qsize()):
            requests = requests + self._ended.get()
        for call in self._calls(requests):
            self._commit(call)

    def _calls(self, requests: list[Request]) -> Iterator[dict[Request, Outcome]]:
        call: dict[Request, Outcome] = {}
        size = 0
        for request in requests:
            call[request] = outcome = self._outcome(request)
            size += len(outcome.body)
            if len(call) == _OUTCOMES_A_CALL or size >= _BYTES_A_CALL:
                yield call
                call, size = {}, 0
        if call:
            yield call

    def _outcome(self, request: Request) -> Outcome:
        if request.set_aside:
            log.warning("an entry is set aside", entry=request.origin, why=request.set_aside)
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

    def _commit(self, call: dict[Request, Outcome]) -> None:
        verdicts = self._host.link.persist(lambda: self._committer.commit(call))
        done, answered, late = [], [], []
        for (request, outcome), verdict in zip(call.items(), verdicts, strict=True):
            if verdict == LATE:
                request.end(timed_out())
                late.append(request)
                continue
            request.outputs = {}
            if type(verdict) is bytes:
                _adopt(request, verdict)
            if verdict != LOST and outcome.kind == "keep":
                self._follow(request, outcome.body if verdict == WRITTEN else None)
                continue
            done.append(request)
            if verdict != LOST:
                answered.append(request)
        # In this order, so that a drained worker has nothing left to tell.
        self._host.observers.answered(answered)
        self._release(done)
        if late:
            self.put(late)

    def _follow(self, request: Request, body: bytes | None) -> None:
        request.set_aside = ""
        self._sequel.follow(request, body, lambda: self.put([request]))


def _adopt(request: Request, stored_state: bytes) -> None:
    """The state that was stored first is the request's outcome, also for events and metrics."""
    if stored_state == b"SUCCESS":
        request.fault = None
    elif stored_state == b"REVOKED":
        request.fault = cancelled()
    else:
        request.fault = request.fault or Fault("engine_error", "a failure was stored before")
