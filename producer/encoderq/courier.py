"""Takes requests through the plain door and brings their replies back, for both clients."""

import hashlib
import math
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import msgpack
import redis

from encoderq import cancels, keys, wire
from encoderq.connection import OUTAGES, REFUSALS, SOCKET_TIMEOUT_S, lua
from encoderq.errors import NoDefaultModel, QueueFull, RequestLost, TimedOut
from encoderq.keys import Lane
from encoderq.links import Link, T
from encoderq.presence import served_models
from encoderq.results import read_reply

_SUBMIT = lua("encoderq", "submit")
_SUBMIT_SHA = hashlib.sha1(_SUBMIT.encode(), usedforsecurity=False).hexdigest()
_HOLDS = lua("encoderq", "holds")
# How often a wait makes sure that Redis has not lost the request.
CHECK_S = 5.0
_LONGEST_REPEATS_S = 24 * 3600
_FULL_POLL_S = 0.02
_LONGEST_PAUSE_S = 0.5


@dataclass(slots=True)
class Ticket:
    """What a producer knows of one request."""

    id: str
    task: str
    model: str
    stream: str
    entry: bytes = b""
    #: Whether an attempt to send it went unanswered, and so may still be on its way.
    was_repeated: bool = False
    deadline: float = math.inf
    reply: dict[str, Any] | None = None


def moment(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


class Courier:
    """`give_up` is always a moment on the monotonic clock."""

    def __init__(
        self,
        link: Link,
        model: str | None,
        max_queued: int,
        queue_timeout_s: float | None,
        reconnect_s: float,
    ) -> None:
        self._link = link
        self._model = None if model is None else keys.check_model_name(model)
        self._max_queued = max_queued
        self._queue_timeout_s = queue_timeout_s
        self._reconnect_s = reconnect_s
        self._repeats_ms = round(min(reconnect_s + 3 * SOCKET_TIMEOUT_S, _LONGEST_REPEATS_S) * 1000)

    async def call(self, task: str, timeout: float | None, fields: dict[str, Any]) -> Any:
        give_up = moment(timeout)
        ticket, packed = await self._prepare(task, fields, give_up)
        await self._post(ticket, packed, fields, give_up)
        try:
            while True:
                try:
                    return await self.receive(ticket, give_up)
                except RequestLost:
                    ticket.entry = await self._enqueue(ticket, packed, give_up)
        except BaseException as error:
            # The caller never sees the ticket, so nobody could read a reply that came later.
            if isinstance(error, TimeoutError) or _is_interruption(error):
                self.abandon([ticket])
            raise

    async def send(self, task: str, fields: dict[str, Any]) -> Ticket:
        """`fields` may also hold `model` and `lane`."""
        ticket, packed = await self._prepare(task, fields, math.inf)
        await self._post(ticket, packed, fields, math.inf)
        return ticket

    async def receive(self, ticket: Ticket, give_up: float) -> Any:
        until, check_at = min(give_up, ticket.deadline), moment(CHECK_S)
        # Another thread or task may be the one that fills the ticket.
        while ticket.reply is None:
            is_last = time.monotonic() >= until
            await self._ride_out(lambda: self._look(ticket, until - time.monotonic()), give_up)
            if ticket.reply is not None:
                break
            if is_last and until == ticket.deadline:
                hint = await self._hint(ticket.model)
                raise TimedOut(f"the request's allotted time ran out{hint}")
            if is_last or time.monotonic() >= check_at:
                check_at = moment(CHECK_S)
                if await self.is_lost(ticket, give_up):
                    raise RequestLost(
                        f"Redis holds neither request {ticket.id} nor its reply: it lost its data, "
                        "or the reply expired unread"
                    )
            if is_last:
                hint = await self._hint(ticket.model)
                raise TimeoutError(f"request {ticket.id} has no reply yet{hint}")
        return read_reply(ticket.task, ticket.reply)

    async def is_lost(self, ticket: Ticket, give_up: float = math.inf) -> bool:
        """Whether Redis holds neither the request nor its reply, as after a restart."""
        call = ("EVAL", _HOLDS, 2, ticket.stream, keys.REPLIES + ticket.id, ticket.entry)
        is_held = await self._ride_out(lambda: self._link.ask(*call), give_up)
        return not is_held and ticket.reply is None

    async def wait_for_redis(self, give_up: float) -> None:
        """Short waits, one after another, would never find that `reconnect_s` has run out."""
        await self._ride_out(lambda: self._link.ask("PING"), give_up)

    async def cancel(self, ids: Sequence[str]) -> None:
        await self._aside(lambda connection: cancels.store(connection, "id", ids))

    async def cancel_job(self, job: str) -> None:
        await self._aside(lambda connection: cancels.cancel_job(connection, job))

    def abandon(self, tickets: Sequence[Ticket], *, keep_replies: bool = False) -> None:
        """Cancel on the way out, where waiting for an absent Redis would only be in the way."""
        ids = [ticket.id for ticket in tickets if ticket.reply is None]

        def tidy(connection: Any) -> None:
            cancels.store(connection, "id", ids)
            if not keep_replies:
                connection.delete(*(keys.REPLIES + each for each in ids))

        if ids:
            self._link.leave(tidy)

    async def models(self) -> list[str]:
        return await self._aside(served_models)

    async def close(self) -> None:
        await self._link.close()

    async def _prepare(
        self, task: str, fields: dict[str, Any], give_up: float
    ) -> tuple[Ticket, bytes]:
        if "id" in fields or "reply_to" in fields:
            raise TypeError("the client sets id and reply_to itself")
        request = {"id": os.urandom(16).hex(), "task": task}
        request.update({name: value for name, value in fields.items() if value is not None})
        model = request.pop("model", None)
        model = (
            await self._default_model(give_up) if model is None else keys.check_model_name(model)
        )
        stream = keys.requests(model, _check_lane(request.pop("lane", "live")))
        return Ticket(request["id"], task, model, stream), wire.pack_request(request)

    async def _post(
        self, ticket: Ticket, packed: bytes, fields: dict[str, Any], give_up: float
    ) -> None:
        try:
            ticket.entry = await self._enqueue(ticket, packed, give_up)
        except BaseException as error:
            if _is_interruption(error):
                self.abandon([ticket])  # it may have got through
            raise
        # This starts after Redis's own count did, so when it ends no `ok` can be written any more.
        allotted_ms = fields.get("allotted_ms")
        if allotted_ms is not None and isinstance(allotted_ms, Real) and float(allotted_ms) > 0:
            ticket.deadline = moment(float(allotted_ms) / 1000)

    async def _default_model(self, give_up: float) -> str:
        if self._model is None:
            served = await self._ride_out(lambda: self._link.aside(served_models), give_up)
            if not served:
                raise NoDefaultModel(
                    "no worker is alive; start one with `encoderq worker --model ID`, or pass "
                    "model= to queue requests until one is"
                )
            if len(served) > 1:
                raise NoDefaultModel(f"pass model= to choose among {', '.join(served)}")
            self._model = served[0]
        return self._model

    async def _enqueue(self, ticket: Ticket, packed: bytes, give_up: float) -> bytes:
        call = (2, ticket.stream, keys.sent(ticket.id), packed, self._max_queued, self._repeats_ms)

        async def submit() -> Any:
            try:
                with suppress(redis.exceptions.NoScriptError):
                    return await self._link.ask("EVALSHA", _SUBMIT_SHA, *call)
                return await self._link.ask("EVAL", _SUBMIT, *call)
            except OUTAGES:
                ticket.was_repeated = True
                raise

        until = min(give_up, moment(self._queue_timeout_s))
        while True:
            try:
                if entry := await self._ride_out(submit, give_up):
                    return bytes(entry)
                cause = f"{ticket.stream} holds {self._max_queued} requests or more (max_queued)"
            except redis.OutOfMemoryError:
                cause = "Redis is at its memory limit (maxmemory)"
            if time.monotonic() >= until:
                raise QueueFull(cause)
            await self._link.sleep(_FULL_POLL_S)

    async def _look(self, ticket: Ticket, seconds: float) -> None:
        key = keys.REPLIES + ticket.id
        try:
            read = (
                self._link.watch(key, seconds) if seconds > 0 else self._link.ask("LINDEX", key, 0)
            )
            packed = await read
        except redis.OutOfMemoryError:  # a full Redis refuses to block
            await self._link.sleep(min(seconds, _FULL_POLL_S))
            packed = await self._link.ask("LINDEX", key, 0)
        if packed is not None:
            ticket.reply = msgpack.unpackb(packed)
            # Only now, so that a lost connection cannot lose the reply. Both keys also expire.
            marks = [] if ticket.was_repeated else [keys.sent(ticket.id)]
            await self._link.tell("DEL", key, *marks)

    async def _hint(self, model: str) -> str:
        with suppress(*OUTAGES):
            if model not in (served := await self._link.aside(served_models)):
                others = f"; served are: {', '.join(served)}" if served else ""
                return f", and no live worker serves {model!r}{others}"
        return ""

    async def _aside(self, work: Callable[[Any], T]) -> T:
        return await self._ride_out(lambda: self._link.aside(work))

    async def _ride_out(self, attempt: Callable[[], Awaitable[T]], give_up: float = math.inf) -> T:
        """Repeat through an outage of up to `reconnect_s`."""
        back_by, pause = None, 0.01
        while True:
            try:
                return await attempt()
            except REFUSALS:
                raise
            except OUTAGES as error:
                now = time.monotonic()
                back_by = back_by or now + self._reconnect_s
                if now >= back_by:
                    raise
                if now >= give_up:
                    raise TimeoutError(f"no reply yet, and Redis is away: {error}") from error
            await self._link.sleep(min(pause, give_up - now))
            pause = min(2 * pause, _LONGEST_PAUSE_S)


def _check_lane(lane: str) -> Lane:
    if lane not in keys.LANES:
        raise ValueError(f"lane must be 'live' or 'bulk', not {lane!r}")
    return lane


def _is_interruption(error: BaseException) -> bool:
    """Ctrl-C, `sys.exit` in a signal handler, or a cancelled task."""
    return not isinstance(error, Exception | GeneratorExit)
