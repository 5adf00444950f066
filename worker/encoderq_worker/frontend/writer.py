"""Writes replies to Redis, a batch at a time, through commit.lua."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import redis
import structlog

from encoderq import keys
from encoderq.retries import LARGE_COMMAND_BYTES, CommandTooLarge
from encoderq_worker.broker.connection import Command, DedicatedConnection, Word
from encoderq_worker.core.errors import RequestFailure, cancelled, timed_out
from encoderq_worker.core.inbox import Inbox
from encoderq_worker.frontend import bulk_pause
from encoderq_worker.frontend.context import FrontendContext
from encoderq_worker.frontend.in_flight import PrefetchLimiter
from encoderq_worker.frontend.protocols.base import Outcome, RequestProtocol
from encoderq_worker.frontend.protocols.celery.workflows import Workflows
from encoderq_worker.frontend.request import Request

_pack = msgspec.msgpack.Encoder().encode

Outcomes = Iterable[tuple[Request, Outcome]]
# The verdicts.
LOST, WRITTEN, LATE = range(3)
# Lua hashes every string that it is given, which was half of Redis's work on a batch of vectors.
# So a reply of this size goes into a list of its own, and the script only renames that.
_STAGED_FROM_BYTES = 16_384


class Committer:
    """Writes outcomes through commit.lua, on a connection of its own. It is not thread-safe."""

    def __init__(self, context: FrontendContext) -> None:
        self._script = context.broker.script("commit")
        self._connection = DedicatedConnection(context.broker.redis)
        self._staging = f"encoderq:staged:{context.consumer_name}:"
        ttls_s = (context.config.result_ttl, context.config.result_expires)
        self._settings = [str(max(round(seconds * 1000), 1)) for seconds in ttls_s]
        self._settings += [str(context.broker.database), str(context.result_database)]

    def commit(self, call: dict[Request, Outcome]) -> list[int | bytes]:
        """Write outcomes, delete their entries, and give their verdicts. It is safe to repeat."""
        self._connection.open()
        large = [
            r for r, o in call.items() if len(o.body) >= _STAGED_FROM_BYTES and o.kind == "reply"
        ]
        if large:
            # A full Redis refuses the lists, and still runs the script.
            with suppress(redis.ResponseError):
                return self._commit_staged(call, large)
        verdicts: list[int | bytes] = self._connection.run(
            self._script, [keys.DEAD], self._arguments(call)
        )
        return verdicts

    def _commit_staged(
        self, call: dict[Request, Outcome], large: list[Request]
    ) -> list[int | bytes]:
        names = [f"{self._staging}{number}".encode() for number in range(len(large))]
        pushes: list[Command] = []
        staged = call.copy()
        for request, name in zip(large, names, strict=True):
            pushes.append(("RPUSH", name, call[request].body))
            staged[request] = msgspec.structs.replace(call[request], kind="staged", body=name)
        verdicts: list[int | bytes] = self._connection.run_between(
            pushes, self._script, [keys.DEAD], self._arguments(staged), ("DEL", *names)
        )
        return verdicts

    def _arguments(self, call: dict[Request, Outcome]) -> list[Word]:
        # One msgpack argument costs the client and Redis far less than seven for each request.
        heads: list[Any] = self._settings.copy()
        server = self._connection.server
        for request, outcome in call.items():
            origin = request.origin
            to_check = "" if request.server == server else origin.digest
            heads += (origin.stream, origin.entry_id, to_check)
            heads += (outcome.kind, outcome.key, outcome.deadline_ms, request.dead_letter)
        return [keys.GROUP, _pack(heads), *[outcome.body for outcome in call.values()]]


log = structlog.get_logger()

# Redis does nothing else during a call, so each is kept short.
_OUTCOMES_A_CALL = 512
_BYTES_A_CALL = 4 << 20


class ResultWriter:
    """Writes one lane's replies, each in the same Redis call that deletes its request."""

    def __init__(
        self,
        context: FrontendContext,
        protocols: Mapping[str, RequestProtocol],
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
        self._bytes_a_call = _BYTES_A_CALL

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
        self._ended.put([request])

    def _outcome(self, request: Request) -> Outcome:
        if request.dead_letter:
            entry, why = request.origin.name, request.dead_letter
            log.warning("an entry goes to the dead-letter stream", entry=entry, why=why)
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
        done, answered, delayed, late = [], list[Request](), list[Request](), []
        kept: dict[Request, bytes | None] = {}
        for (request, outcome), verdict in zip(call.items(), verdicts, strict=True):
            if verdict == LATE:
                request.end(timed_out())
                late.append(request)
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
            if verdict != LOST or request.status == "cancelled":
                (delayed if request.is_delayed else answered).append(request)
        if kept:
            self._workflows.follow(kept)
        # In this order, so that a drained worker has nothing left to tell.
        for observer in self._context.observers:
            observer.delayed(delayed)
            observer.answered(answered)
        self._context.in_flight.remove(done)
        self._limiter.give_back(done)
        if late:
            self._ended.put(late)


def _adopt(request: Request, stored_state: bytes) -> None:
    """The state that was stored first is the request's outcome, also for events and metrics."""
    if stored_state == b"SUCCESS":
        request.failure = None
    elif stored_state == b"REVOKED":
        request.failure = cancelled()
    elif not request.failure:
        request.failure = RequestFailure("engine_error", "a failure was stored before")
