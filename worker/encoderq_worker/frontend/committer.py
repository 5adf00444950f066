"""Calls commit.lua, which explains the arguments."""

from contextlib import suppress
from typing import Any

import msgpack
import redis

from encoderq import keys
from encoderq_worker.broker.connection import Command, DedicatedConnection, Word
from encoderq_worker.frontend.context import WorkerContext
from encoderq_worker.frontend.protocols.base import Outcome
from encoderq_worker.frontend.request import Request

# The verdicts.
LOST, WRITTEN, LATE = range(3)
# Lua hashes every string that it is given, which was half of Redis's work on a batch of vectors.
# So a reply of this size goes into a list of its own, and the script only renames that.
_STAGED_FROM_BYTES = 16_384


class Committer:
    """Writes outcomes through commit.lua, on a connection of its own. It is not thread-safe."""

    def __init__(self, context: WorkerContext) -> None:
        self._script = context.broker.script("commit")
        self._connection = DedicatedConnection(context.broker.redis)
        self._staging = f"encoderq:staged:{context.consumer_name}:"
        ttls_s = (context.config.result_ttl, context.config.result_expires)
        self._settings = [str(max(round(seconds * 1000), 1)) for seconds in ttls_s]
        self._settings += [str(context.broker.database), str(context.result_database)]

    def commit(self, call: dict[Request, Outcome]) -> list[int | bytes]:
        """Gives a verdict for each. It is safe to repeat."""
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
            staged[request] = call[request]._replace(kind="staged", body=name)
        verdicts: list[int | bytes] = self._connection.run_between(
            pushes, self._script, [keys.DEAD], self._arguments(staged), ("DEL", *names)
        )
        return verdicts

    def _arguments(self, call: dict[Request, Outcome]) -> list[Word]:
        # One msgpack argument costs the client and Redis far less than seven for each request.
        heads: list[Any] = self._settings.copy()
        for request, (kind, key, deadline_ms, _) in call.items():
            stream, entry_id, digest = request.origin
            to_check = "" if request.server == self._connection.server else digest
            heads += (stream, entry_id, to_check, kind, key, deadline_ms, request.dead_letter)
        packed = msgpack.packb(heads, use_bin_type=False)
        return [keys.GROUP, packed, *[outcome.body for outcome in call.values()]]
