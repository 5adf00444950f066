"""Takes requests by the native protocol and brings their replies back, for both clients."""

import hashlib
import math
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import msgpack
import redis

from encoderq import cancels, keys, wire
from encoderq.connection import SOCKET_TIMEOUT_S, lua
from encoderq.connection_classes import Command
from encoderq.errors import (
    NoDefaultModel,
    NotReplicated,
    QueueFull,
    RequestError,
    RequestLost,
    TimedOut,
)
from encoderq.keys import Lane
from encoderq.pending import OpenRequests, PendingRequest
from encoderq.presence import ASK_FOR_HEARTBEATS, read_heartbeats, served_models
from encoderq.retries import OUTAGES, CommandTooLarge, Retries, moment
from encoderq.tasks import read_reply
from encoderq.transport import GRACE_S, T, Transport
from encoderq.transport.watcher import arrived

_SUBMIT = lua("encoderq", "submit")
_SUBMIT_SHA = hashlib.sha1(_SUBMIT.encode(), usedforsecurity=False).hexdigest()
_HOLDS = lua("encoderq", "holds")
# How often a wait makes sure that Redis has not lost the request.
CHECK_S = 5.0
_LONGEST_REPEATS_S = 24 * 3600
_FULL_POLL_S = 0.02
# A Redis that was full is likely to be so again soon, which a blocked command would not hear of.
_FULL_AGAIN_S = 0.5
_FULL = "Redis is at its memory limit (maxmemory)"
_LONGEST_WAIT_FOR_REPLICAS_S = 2.0

#: Is told, every few seconds, why a request is still waited for.
OnWait = Callable[[str], None]


class RequestDispatcher:
    """Sends requests and waits for replies. `give_up` is always on the monotonic clock."""

    # Also for a client that an earlier release has pickled.
    _tenant = keys.DEFAULT_TENANT

    def __init__(
        self,
        transport: Transport,
        model: str | None,
        max_queued: int,
        queue_timeout_s: float | None,
        reconnect_s: float,
        wait_replicas: int = 0,
        *,
        tenant: str | None = None,
    ) -> None:
        if not isinstance(wait_replicas, int) or wait_replicas < 0:
            raise ValueError("wait_replicas must be a whole number, 0 or more")
        self._transport = transport
        self._model = None if model is None else keys.served_name(model)
        if tenant is not None:
            self._tenant = keys.check_tenant_name(tenant)
        self._max_queued = max_queued
        self._queue_timeout_s = queue_timeout_s
        self._reconnect_s = reconnect_s
        self._replicas = int(wait_replicas)
        self._repeats_ms = round(min(reconnect_s + 6 * SOCKET_TIMEOUT_S, _LONGEST_REPEATS_S) * 1000)
        self._held = OpenRequests()

    async def call(self, task: str, timeout: float | None, fields: dict[str, Any]) -> Any:
        give_up = moment(timeout)
        pending, packed = await self._prepare(task, fields, give_up)
        await self._post(pending, packed, fields, give_up, None)
        try:
            while True:
                try:
                    return await self.receive(pending, give_up)
                except RequestLost:
                    if time.monotonic() >= give_up:
                        hint = await self._hint(pending.model)
                        raise TimeoutError(
                            f"request {pending.id} is gone from Redis{hint}"
                        ) from None
                    pending.entry = await self._enqueue(pending, packed, give_up, None)
        except BaseException as error:
            self._abandon_after(error, pending)
            raise

    async def send(
        self,
        task: str,
        fields: dict[str, Any],
        give_up: float = math.inf,
        on_wait: OnWait | None = None,
    ) -> PendingRequest:
        """Enqueue a request. `fields` may also hold `model`, `lane` and `tenant`."""
        pending, packed = await self._prepare(task, fields, give_up)
        await self._post(pending, packed, fields, give_up, on_wait)
        self._held.add(pending)
        return pending

    async def receive(self, pending: PendingRequest, give_up: float) -> Any:
        until, check_at = min(give_up, pending.deadline), moment(CHECK_S)

        def is_in_doubt() -> bool:
            return pending.interruptions != self._transport.interruptions

        def look() -> Awaitable[None]:
            left_s = min(until, check_at) - time.monotonic()
            return self._fetch_reply(pending, 0 if is_in_doubt() else left_s)

        # Another thread or task may be the one that gets the reply.
        while pending.reply is None:
            is_last = time.monotonic() >= until
            await self._retry_outages(look, give_up)
            if pending.reply is not None:
                break
            if is_last and until == pending.deadline:
                raise await self._timed_out(pending)
            if is_last or time.monotonic() >= check_at or is_in_doubt():
                check_at = moment(CHECK_S)
                is_lost, is_full = await self._check(pending, give_up)
                if is_lost:
                    raise RequestLost(
                        f"Redis holds neither request {pending.id} nor its reply: it lost its "
                        "data, or the reply expired unread"
                    )
                if is_last and pending.reply is None:
                    hint = await self._hint(pending.model) or (f", and {_FULL}" if is_full else "")
                    raise TimeoutError(f"request {pending.id} has no reply yet{hint}")
        return self._result(pending.task, pending.reply)

    async def is_lost(self, pending: PendingRequest, give_up: float = math.inf) -> bool:
        """Whether Redis holds neither the request nor its reply, as after a restart."""
        return (await self._check(pending, give_up))[0]

    async def wait_for_redis(self, give_up: float) -> None:
        """Wait out an outage in one piece, so that `reconnect_s` can run out."""
        await self._retry_outages(lambda: self._transport.execute("PING"), give_up)

    async def cancel(self, ids: Sequence[str]) -> None:
        if ids:
            await self._write(lambda: cancels.command("id", ids))

    async def cancel_job(self, job: str) -> None:
        await self._write(lambda: cancels.command("job", [job]))
        await self._transport.sleep(cancels.JOB_COVERS_S)

    def abandon(self, requests: Sequence[PendingRequest], *, keep_replies: bool = False) -> None:
        """Cancel on the way out, where waiting for an absent Redis would only be in the way."""
        ids = [pending.id for pending in requests if pending.reply is None]

        def tidy(connection: Any) -> None:
            cancels.store(connection, "id", ids)
            if not keep_replies:
                connection.delete(*(keys.REPLIES + each for each in ids))

        if ids:
            self._transport.run_detached(tidy)

    async def models(self, give_up: float = math.inf) -> list[str]:
        return await self._retry_outages(self._served_models, give_up)

    async def close(self) -> None:
        await self._transport.close()

    def _result(self, task: str, reply: dict[str, Any]) -> Any:
        return read_reply(task, reply)

    async def _prepare(
        self, task: str, fields: dict[str, Any], give_up: float
    ) -> tuple[PendingRequest, bytes]:
        if "id" in fields or "reply_to" in fields:
            raise TypeError("the client sets id and reply_to itself")
        request = {"id": os.urandom(16).hex(), "task": task}
        request.update({name: value for name, value in fields.items() if value is not None})
        model = request.pop("model", None)
        model = await self._default_model(give_up) if model is None else keys.served_name(model)
        tenant = keys.check_tenant_name(request.pop("tenant", self._tenant))
        stream = keys.requests(model, _check_lane(request.pop("lane", "live")), tenant)
        return PendingRequest(request["id"], task, model, stream), wire.pack_request(request)

    async def _post(
        self,
        pending: PendingRequest,
        packed: bytes,
        fields: dict[str, Any],
        give_up: float,
        on_wait: OnWait | None,
    ) -> None:
        try:
            pending.entry = await self._enqueue(pending, packed, give_up, on_wait)
        except BaseException as error:
            self._abandon_after(error, pending)  # it may have got through
            raise
        # This starts after Redis's own count did, so when it ends no `ok` can be written any more.
        allotted_ms = fields.get("allotted_ms")
        if allotted_ms is not None and isinstance(allotted_ms, Real) and float(allotted_ms) > 0:
            pending.deadline = moment(float(allotted_ms) / 1000)

    def _abandon_after(self, error: BaseException, pending: PendingRequest) -> None:
        """The caller never gets a handle, so nobody could read a reply that came later."""
        # Ctrl-C, `sys.exit` in a signal handler, or a cancelled task.
        is_interrupted = not isinstance(error, Exception | GeneratorExit)
        if is_interrupted or isinstance(error, TimeoutError | NotReplicated):
            self.abandon([pending])

    async def _default_model(self, give_up: float) -> str:
        if self._model is None:
            if not (served := await self.models(give_up)):
                raise NoDefaultModel(
                    "no worker is alive; start one with `encoderq worker --model ID`, or pass "
                    "model= to queue requests until one is"
                )
            if len(served) > 1:
                raise NoDefaultModel(f"pass model= to choose among {', '.join(served)}")
            self._model = served[0]
        return self._model

    async def _enqueue(
        self, pending: PendingRequest, packed: bytes, give_up: float, on_wait: OnWait | None
    ) -> bytes:
        """Add a request to its stream, waiting while that is full. An earlier entry was lost."""
        until, tell_at = min(give_up, moment(self._queue_timeout_s)), moment(CHECK_S)
        while True:
            try:
                if not isinstance(found := await self._submit(pending, packed, give_up), int):
                    return bytes(found)
                limit = "max_queued" if found >= self._max_queued else "the tenant's --max-queued"
                cause = f"{pending.stream} holds {found} requests or more ({limit})"
            except redis.OutOfMemoryError:
                cause = _FULL
                if await self._retry_outages(self._free_memory, give_up):
                    continue
            except CommandTooLarge as error:
                message = f"the request has {len(packed)} bytes, and {error}"
                raise RequestError(message, "too_large") from None
            if time.monotonic() >= until:
                raise QueueFull(cause)
            if on_wait and time.monotonic() >= tell_at:
                tell_at = moment(CHECK_S)
                on_wait(cause)
            await self._transport.sleep(_FULL_POLL_S)

    async def _submit(self, pending: PendingRequest, packed: bytes, give_up: float) -> Any:
        call = (2, pending.stream, keys.sent(pending.id), packed)
        arguments = (*call, self._max_queued, self._repeats_ms, pending.entry)
        before, tries = self._transport.interruptions, 0

        def command(script: Command) -> Command:
            nonlocal tries
            tries += 1
            pending.interruptions = self._transport.interruptions
            return (*script, *arguments)

        try:
            return await self._write(lambda: command(("EVALSHA", _SUBMIT_SHA)), give_up)
        except redis.exceptions.NoScriptError:
            tries -= 1
            return await self._write(lambda: command(("EVAL", _SUBMIT)), give_up)
        finally:
            pending.was_repeated |= tries > 1 or self._transport.interruptions != before

    def _write(self, command: Callable[[], Command], give_up: float = math.inf) -> Awaitable[Any]:
        """A script's answer, once `wait_replicas` replicas have what it wrote, if it wrote."""
        if self._replicas:
            return self._write_replicated(command, give_up)
        return self._retry_outages(lambda: self._transport.execute(*command()), give_up)

    async def _write_replicated(self, command: Callable[[], Command], give_up: float) -> Any:
        until = min(give_up, moment(max(self._reconnect_s, _LONGEST_WAIT_FOR_REPLICAS_S)))

        def attempt() -> Awaitable[list[Any]]:
            seconds = min(until - time.monotonic(), _LONGEST_WAIT_FOR_REPLICAS_S)
            wait = ("WAIT", self._replicas, max(round(seconds * 1000), 100))
            return self._transport.execute_all([command(), wait])

        while True:
            answer, replicas = await self._retry_outages(attempt, give_up)
            if isinstance(answer, int) or replicas >= self._replicas:
                return answer
            if time.monotonic() >= until:
                cause = (
                    f"{replicas} replica(s) have the write, and wait_replicas is {self._replicas}"
                )
                raise TimeoutError(cause) if until == give_up else NotReplicated(cause)

    async def _fetch_reply(self, pending: PendingRequest, seconds: float) -> None:
        """Wait for the reply without taking it, so that no cut loses it, and then delete it."""
        key, packed = keys.REPLIES + pending.id, None
        is_polling = seconds > 0 and time.monotonic() < self._held.keep_looking_until
        if seconds > 0 and not is_polling:
            try:
                packed = await self._transport.watch(key, seconds)
            except redis.OutOfMemoryError:  # a full Redis refuses to block
                is_polling, self._held.keep_looking_until = True, moment(_FULL_AGAIN_S)
        if seconds <= 0 or is_polling:
            packed = await self._transport.execute("LINDEX", key, 0)
        if packed is None and is_polling and not await self._free_memory():
            await self._transport.sleep(min(seconds, _FULL_POLL_S))
        if packed is not None:
            pending.reply = msgpack.unpackb(packed)
            # Only now, so that a lost connection cannot lose the reply. Both keys also expire.
            marks = [] if pending.was_repeated else [keys.sent(pending.id)]
            await self._transport.send("DEL", key, *marks)

    async def _check(self, pending: PendingRequest, give_up: float) -> tuple[bool, bool]:
        """Whether the request is lost, and whether Redis is full."""
        call = ("EVAL", _HOLDS, 2, pending.stream, keys.REPLIES + pending.id, pending.entry)
        pending.interruptions = self._transport.interruptions
        is_held, is_full = await self._retry_outages(
            lambda: self._transport.execute(*call), give_up
        )
        if is_full:
            await self._retry_outages(self._free_memory, give_up)
        return not is_held and pending.reply is None, bool(is_full)

    async def _free_memory(self) -> bool:
        """Moves the replies that callers have not asked for yet out of a full Redis, if it has any.

        Else they could be the very ones that the next request, or paused bulk work, waits behind.
        """
        held = self._held
        if (start := time.monotonic()) < held.look_at:
            return False
        held.look_at, pause_s = start + CHECK_S, 0.0
        try:
            requests = held.unanswered()
            places = await arrived(
                self._transport.execute, [keys.REPLIES + each.id for each in requests]
            )
            # The more there are to look for, the longer the pause.
            pause_s = time.monotonic() - start
            for place in places:
                await self._fetch_reply(requests[place], 0)
                held.keep_looking_until = moment(_FULL_AGAIN_S)
        finally:
            held.look_at = moment(pause_s)
        return bool(places)

    async def _served_models(self) -> list[str]:
        return served_models(read_heartbeats(await self._transport.execute(*ASK_FOR_HEARTBEATS)))

    async def _timed_out(self, pending: PendingRequest) -> TimedOut:
        return TimedOut(f"the request's allotted time ran out{await self._hint(pending.model)}")

    async def _hint(self, model: str) -> str:
        with suppress(*OUTAGES):
            served = await self._transport.until(moment(GRACE_S), self._served_models())
            return unserved_hint(model, served)
        return ""

    async def _retry_outages(
        self, attempt: Callable[[], Awaitable[T]], give_up: float = math.inf
    ) -> T:
        """Repeat through an outage of up to `reconnect_s`."""
        retries = None
        while True:
            try:
                if give_up == math.inf:
                    return await attempt()
                return await self._transport.until(
                    max(give_up, time.monotonic()) + GRACE_S, attempt()
                )
            except OUTAGES as error:
                retries = retries or Retries(self._reconnect_s)
                pause_s = retries.pause_after(error)
                if (left_s := give_up - time.monotonic()) <= 0:
                    raise TimeoutError(f"no reply yet, and Redis is away: {error}") from error
            await self._transport.sleep(min(pause_s, left_s))


def unserved_hint(model: str, served: list[str]) -> str:
    """The end of a message about a wait, if no worker is there to end it."""
    others = f"; served are: {', '.join(served)}" if served else ""
    return "" if model in served else f", and no live worker serves {model!r}{others}"


def _check_lane(lane: str) -> Lane:
    if lane not in keys.LANES:
        raise ValueError(f"lane must be 'live' or 'bulk', not {lane!r}")
    return lane
