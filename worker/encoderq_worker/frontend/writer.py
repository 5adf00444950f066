"""Commits one lane's outcomes, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Protocol

import structlog

from encoderq.retries import LARGE_COMMAND_BYTES, CommandTooLarge
from encoderq_worker.core.errors import RequestFailure, cancelled, timed_out
from encoderq_worker.engine.request import Request
from encoderq_worker.frontend import bulk_pause
from encoderq_worker.frontend.committer import LATE, LOST, WRITTEN, Committer
from encoderq_worker.frontend.context import WorkerContext
from encoderq_worker.frontend.protocols.base import Outcome, RequestProtocol

log = structlog.get_logger()

# Redis does nothing else during a call, so each is kept short.
_OUTCOMES_A_CALL = 512
_BYTES_A_CALL = 4 << 20


class Sequel(Protocol):
    def follow(
        self, bodies: dict[Request, bytes | None], done: Callable[[list[Request]], None]
    ) -> None:
        """Do what comes after kept entries' results. A body is None if one was stored before."""


class ResultWriter:
    def __init__(
        self,
        context: WorkerContext,
        protocols: Mapping[str, RequestProtocol],
        sequel: Sequel,
        release: Callable[[list[Request]], None],
    ) -> None:
        """`release` gets the requests that we are done with, whoever answered them."""
        self._context = context
        self._protocols = protocols
        self._sequel = sequel
        self._release = release
        self._committer = Committer(context)
        self._pause = bulk_pause.BulkPause(context)
        self._bytes_a_call = _BYTES_A_CALL
        self._ended: SimpleQueue[list[Request]] = SimpleQueue()

    def put(self, requests: list[Request]) -> None:
        self._ended.put(requests)

    def run(self) -> None:
        # So that the first reply does not wait for a connection, and for Redis to load the script.
        self._context.broker.retry_forever(lambda: self._committer.commit({}))
        while not self._context.broker.closed.is_set():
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
                verdicts = self._context.broker.retry_forever(partial(self._committer.commit, call))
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
        request.end(RequestFailure("too_large", f"{message}; send fewer texts at a time"))
        self.put([request])

    def _outcome(self, request: Request) -> Outcome:
        if request.dead_letter:
            log.warning(
                "an entry goes to the dead-letter stream",
                entry=request.origin[:2],
                why=request.dead_letter,
            )
        if not request.id:
            return Outcome("none")
        protocol = self._protocols[request.origin.stream]
        try:
            return protocol.outcome(request)
        except RequestFailure as failure:
            request.end(failure.with_traceback(None))
        except Exception:
            log.exception("a result could not be encoded", id=request.id)
            request.end(RequestFailure("engine_error", "the worker failed to encode the result"))
        return protocol.outcome(request)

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
                request.dead_letter = ""
                kept[request] = outcome.body if verdict == WRITTEN else None
                continue
            done.append(request)
            if verdict != LOST:
                answered.append(request)
        if kept:
            self._sequel.follow(kept, self.put)
        # In this order, so that a drained worker has nothing left to tell.
        self._context.observers.answered(answered)
        self._release(done)
        if late:
            self.put(late)


def _adopt(request: Request, stored_state: bytes) -> None:
    """The state that was stored first is the request's outcome, also for events and metrics."""
    if stored_state == b"SUCCESS":
        request.failure = None
    elif stored_state == b"REVOKED":
        request.failure = cancelled()
    else:
        request.failure = request.failure or RequestFailure(
            "engine_error", "a failure was stored before"
        )
