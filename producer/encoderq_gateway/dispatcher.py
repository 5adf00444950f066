"""The client's dispatcher, with what a gateway does differently."""

import asyncio
import math
import os
import time
from contextlib import suppress
from typing import Any

import msgpack
import redis

from encoderq import keys, wire
from encoderq.connection import RedisTarget, lua
from encoderq.connection_classes import Command
from encoderq.dispatcher import RequestDispatcher, unserved_hint
from encoderq.errors import QueueFull
from encoderq.keys import Lane
from encoderq.pending import PendingRequest
from encoderq.retries import moment
from encoderq.tasks import raise_unless_ok
from encoderq.transport.asynchronous import AsyncTransport
from encoderq_gateway.config import GatewayConfig
from encoderq_gateway.errors import invalid

#: A reply as a worker wrote it, whose status is `ok`.
Reply = dict[str, Any]

_WITHDRAW = lua("encoderq_gateway", "withdraw")
_FETCH = lua("encoderq_gateway", "fetch")
_RECONNECT_S = 2.0
# Beyond its allotted time, a request may wait this long for a worker to say that it is late.
_KEPT_FOR_MS = 3600 * 1000


class GatewayDispatcher(RequestDispatcher):
    """Gives replies as plain data, never waits on a full queue, and withdraws what is unwanted."""

    def __init__(self, config: GatewayConfig) -> None:
        patience_s = config.reconnect_s
        if patience_s is None:
            patience_s = max(RedisTarget(config.redis).patience_s, _RECONNECT_S)
        super().__init__(AsyncTransport(config.redis), None, config.max_queued, 0, patience_s)
        #: The names that live workers serve, which the catalog keeps up to date.
        self.served: list[str] = []
        self._withdrawing: set[asyncio.Task[None]] = set()

    async def execute(self, command: Command, give_up: float = math.inf) -> Any:
        return await self._retry_outages(lambda: self._transport.execute(*command), give_up)

    async def leave(self, pending: PendingRequest, fields: dict[str, Any], give_up: float) -> None:
        """Enqueue a request that any gateway can `fetch` or `withdraw` later."""
        await self._post(pending, _pack(pending, fields), fields, give_up, None)
        try:
            kept_ms = fields["allotted_ms"] + _KEPT_FOR_MS
            await self.execute(("PEXPIRE", keys.sent(pending.id), kept_ms), give_up)
        except BaseException as error:
            self._abandon_after(error, pending)
            raise

    async def fetch(self, pending: PendingRequest, wait_s: float) -> Reply | bool:
        """The reply, which stays in Redis; or else whether the request is still there."""
        key, until = keys.REPLIES + pending.id, moment(wait_s)
        look = "EVAL", _FETCH, 3, pending.stream, keys.sent(pending.id), key, self._repeats_ms
        while isinstance(found := await self.execute(look), int):
            if (allotted_s := (found - _KEPT_FOR_MS) / 1000) <= 0:
                raise await self._timed_out(pending)
            if (left_s := min(until - time.monotonic(), allotted_s)) <= 0:
                return True
            try:
                await self._transport.watch(key, left_s)
            except redis.RedisError:  # it is full, or else the next command finds it away too
                await self._transport.sleep(min(left_s, 0.1))
        return self._result("", msgpack.unpackb(found)) if found else False

    async def withdraw(self, pending: PendingRequest, may_yet_arrive: bool = False) -> bool:
        """Delete a request or its reply. Gives whether there was one."""
        names = pending.stream, keys.sent(pending.id), keys.REPLIES + pending.id
        arguments = keys.GROUP, pending.id, pending.entry, self._repeats_ms * may_yet_arrive
        script = "EVAL", _WITHDRAW, 5, *names, keys.CANCELS, "encoderq:withdrawn", *arguments
        return bool(await self.execute(script))

    async def close(self) -> None:
        if self._withdrawing:
            await asyncio.wait(self._withdrawing, timeout=1)
        await super().close()

    def _abandon_after(self, error: BaseException, pending: PendingRequest) -> None:
        async def withdraw() -> None:
            with suppress(redis.RedisError):  # then its allotted time ends it
                await self.withdraw(pending, pending.was_repeated or not pending.entry)

        if pending.reply is None and not isinstance(error, QueueFull | GeneratorExit):
            self._withdrawing.add(task := asyncio.create_task(withdraw()))
            task.add_done_callback(self._withdrawing.discard)

    def _result(self, _task: str, reply: dict[str, Any]) -> Reply:
        raise_unless_ok(reply)
        return reply

    async def _prepare(
        self, task: str, fields: dict[str, Any], _give_up: float
    ) -> tuple[PendingRequest, bytes]:
        queue = map(fields.pop, ("model", "lane", "tenant"))
        pending = pending_request(os.urandom(16).hex(), task, *queue)
        return pending, _pack(pending, fields)

    async def _hint(self, model: str) -> str:
        return unserved_hint(model, self.served)


def pending_request(
    request_id: str, task: str, model: str, lane: Lane, tenant: str
) -> PendingRequest:
    return PendingRequest(request_id, task, model, keys.requests(model, lane, tenant))


def _pack(pending: PendingRequest, fields: dict[str, Any]) -> bytes:
    request = {"id": pending.id, "task": pending.task}
    request.update({name: value for name, value in fields.items() if value is not None})
    try:
        return wire.pack_request(request)
    except (OverflowError, TypeError):
        raise invalid("a number is too large") from None
