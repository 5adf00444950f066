"""Writes replies to Redis, a batch at a time, through commit.lua."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import structlog

from encoderq.retries import LARGE_COMMAND_BYTES, CommandTooLarge
from encoderq_worker.core.errors import RequestFailure, cancelled, timed_out
from encoderq_worker.core.inbox import Inbox
from encoderq_worker.frontend import bulk_pause
from encoderq_worker.frontend.committer import LATE, LOST, QUEUE_FULL, WRITTEN, Committer
from encoderq_worker.frontend.context import FrontendContext
from encoderq_worker.frontend.prefetch import PrefetchLimiter
from encoderq_worker.frontend.protocols.base import Outcome, Protocols
from encoderq_worker.frontend.protocols.celery.workflows import Workflows
from encoderq_worker.frontend.request import Request

Outcomes = Iterable[tuple[Request, Outcome]]

log = structlog.get_logger()

# Redis does nothing else during a call, so each is kept short.
_OUTCOMES_A_CALL = 512


class ResultWriter:
    """Writes one lane's replies, each in the same Redis call that deletes its request."""

    def __init__(
        self,
        context: FrontendContext,
        protocols: Protocols,
        ended: Inbox[list[Request]],
        limiter: PrefetchLimiter,
        workflows: Workflows,
    ) -> None:
        self._context = context
        self._protocols = protocols
        self._ended = ended
        self._limiter = limiter
        self._workflows = workflows
        self._committer = Committer(context)
        self._pause = bulk_pause.BulkPause(context)
        # What Redis takes in one command, as far as we have found.
        self._most_bytes = math.inf

    def connect(self) -> None:
        """Connect and load the script, so that the first reply waits for neither."""
        self._context.broker.retry_forever(lambda: self._committer.commit({}))

    def wait_for_ended(self) -> list[Request]:
        requests = self._pause.end_unwanted()
        patience_s = bulk_pause.RETRY_S if self._pause else None
        for ended in self._ended.take(0 if requests else patience_s):
            requests += ended
        return requests

    def write(self, requests: list[Request]) -> None:
        outcomes: Outcomes = zip(requests, map(self._outcome, requests), strict=True)
        if requests and requests[0].lane == "bulk":
            outcomes = (each for each in outcomes if self._pause.admits(*each))
        self._commit_all(outcomes)
        while released := self._pause.release():
            self._commit_all(released.items())

    def _commit_all(self, outcomes: Outcomes) -> None:
        for call in self._calls(outcomes):
            try:
                verdicts = self._context.broker.retry_forever(partial(self._committer.commit, call))
            except CommandTooLarge as error:
                self._commit_in_parts(call, error)
            else:
                self._apply(call, verdicts)

    def _calls(self, outcomes: Outcomes) -> Iterator[dict[Request, Outcome]]:
        call: dict[Request, Outcome] = {}
        size, most = 0, min(self._most_bytes, self._committer.connection.bytes_a_call)
        for request, outcome in outcomes:
            size += len(outcome.body)
            if call and (len(call) == _OUTCOMES_A_CALL or size > most):
                yield call
                call, size = {}, len(outcome.body)
            call[request] = outcome
        if call:
            yield call

    def _commit_in_parts(self, call: dict[Request, Outcome], error: CommandTooLarge) -> None:
        """A reply that Redis refuses even alone becomes an error."""
        if len(call) > 1:
            self._most_bytes = min(self._most_bytes, LARGE_COMMAND_BYTES) * 3 // 4
            self._commit_all(call.items())
            return
        ((request, outcome),) = call.items()
        message = f"the reply has {len(outcome.body)} bytes, and {error}"
        log.warning(message, id=request.id)
        request.end(RequestFailure("too_large", f"{message}; send fewer texts at a time"))
        self._ended.put([request])

    def _outcome(self, request: Request) -> Outcome:
        if request.dead_letter:
            entry, why = request.origin.name, request.dead_letter
            log.warning("an entry goes to the dead-letter stream", entry=entry, why=why)
        if not request.id:
            return Outcome("none")
        protocol = self._protocols[request.is_celery]
        try:
            return protocol.outcome(request)
        except RequestFailure as failure:
            request.end(failure.with_traceback(None))
        except Exception:
            log.exception("a result could not be encoded", id=request.id)
            request.end(RequestFailure("engine_error", "the worker failed to encode the result"))
        return protocol.outcome(request)

    def _apply(self, call: dict[Request, Outcome], verdicts: dict[Request, int | bytes]) -> None:
        done, answered, delayed, refused = [], list[Request](), list[Request](), []
        kept: dict[Request, bytes | None] = {}
        for request, outcome in call.items():
            verdict = verdicts[request]
            if verdict in (LATE, QUEUE_FULL):
                request.end(timed_out() if verdict == LATE else _queue_full(request))
                refused.append(request)
                continue
            request.output.parts.clear()
            if type(verdict) is bytes:
                _adopt(request, verdict)
            if verdict != LOST and outcome.kind == "keep":
                request.dead_letter = ""
                kept[request] = outcome.body if verdict == WRITTEN else None
                continue
            done.append(request)
            # A producer that withdraws a request deletes its entry too.
            if outcome.kind != "move" and (verdict != LOST or request.status == "cancelled"):
                (delayed if request.is_delayed else answered).append(request)
        if kept:
            self._workflows.follow(kept)
        # In this order, so that a drained worker has nothing left to tell.
        for observer in self._context.observers:
            observer.delayed(delayed)
            observer.answered(answered)
        self._context.in_flight.remove(done)
        self._limiter.give_back(done)
        if refused:
            self._ended.put(refused)


def _queue_full(request: Request) -> RequestFailure:
    message = f"the queue of the tenant {request.moves_to} is at its limit (--max-queued)"
    return RequestFailure("queue_full", message)


def _adopt(request: Request, stored_state: bytes) -> None:
    """The state that was stored first is the request's outcome, also for events and metrics."""
    if stored_state == b"SUCCESS":
        request.failure = None
    elif stored_state == b"REVOKED":
        request.failure = cancelled()
    elif not request.failure:
        request.failure = RequestFailure("engine_error", "a failure was stored before")
