"""Makes the calls of commit.lua, whose head explains their arguments."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import msgspec
import redis

from encoderq import keys
from encoderq_worker.broker.connection import Command, DedicatedConnection, Word
from encoderq_worker.frontend.context import FrontendContext
from encoderq_worker.frontend.protocols.base import Outcome
from encoderq_worker.frontend.request import Request

_pack = msgspec.msgpack.Encoder().encode

# The verdicts.
LOST, WRITTEN, LATE, QUEUE_FULL = range(4)
# Lua hashes every string that it is given, which is half of Redis's work on a batch of vectors.
# So a run of replies of this size goes into a list of its own, and the script only renames that.
_STAGED_FROM_BYTES = 16_384


#: An outcome's kind, digest, key, deadline and why.
_Head = tuple[str, str, str, float, str]
#: One list may get the replies of several tenants, each of which has a stream.
_ByStream = dict[str, list[Request]]


class _Run(msgspec.Struct, gc=False):
    """Outcomes that differ only in their entries and bodies."""

    head: _Head
    requests: _ByStream
    bodies: list[bytes]

    @property
    def is_large(self) -> bool:
        return self.head[0] == "reply" and sum(map(len, self.bodies)) >= _STAGED_FROM_BYTES


class Committer:
    """Writes outcomes through commit.lua, on a connection of its own. It is not thread-safe."""

    def __init__(self, context: FrontendContext) -> None:
        self._script = context.broker.script("commit")
        self.connection = DedicatedConnection(context.broker.redis)
        self._staging = f"encoderq:staged:{context.consumer_name}:"
        ttls_s = (context.config.result_ttl, context.config.result_expires)
        self._settings = [str(max(round(seconds * 1000), 1)) for seconds in ttls_s]
        self._settings += [str(context.broker.database), str(context.result_database)]

    def commit(self, call: dict[Request, Outcome]) -> dict[Request, int | bytes]:
        """Write outcomes, delete their entries, and give their verdicts. It is safe to repeat."""
        self.connection.open()
        runs = self._runs(call)
        requests = [x for run in runs for its in run.requests.values() for x in its]
        return dict(zip(requests, self._commit(runs), strict=True))

    def _runs(self, call: dict[Request, Outcome]) -> list[_Run]:
        grouped: defaultdict[_Head, _ByStream] = defaultdict(lambda: defaultdict(list))
        server = self.connection.server
        for request, outcome in call.items():
            origin = request.origin
            to_check = "" if request.server == server else origin.digest
            head = outcome.kind, to_check, outcome.key, outcome.deadline_ms, request.dead_letter
            grouped[head][origin.stream].append(request)
        return [
            _Run(head, requests, [call[x].body for its in requests.values() for x in its])
            for head, requests in grouped.items()
        ]

    def _commit(self, runs: list[_Run]) -> list[int | bytes]:
        if large := [number for number, run in enumerate(runs) if run.is_large]:
            # A full Redis refuses the lists, and still runs the script.
            with suppress(redis.ResponseError):
                return self._commit_staged(runs.copy(), large)
        verdicts: list[int | bytes] = self.connection.run(
            self._script, [keys.DEAD], self._arguments(runs)
        )
        return verdicts

    def _commit_staged(self, runs: list[_Run], large: list[int]) -> list[int | bytes]:
        names = [f"{self._staging}{number}".encode() for number in large]
        pushes: list[Command] = []
        for number, name in zip(large, names, strict=True):
            run = runs[number]
            pushes.append(("RPUSH", name, *run.bodies))
            runs[number] = _Run(("staged", *run.head[1:]), run.requests, [name])
        verdicts: list[int | bytes] = self.connection.run_between(
            pushes, self._script, [keys.DEAD], self._arguments(runs), ("DEL", *names)
        )
        return verdicts

    def _arguments(self, runs: list[_Run]) -> list[Word]:
        # One msgpack argument costs the client and Redis far less than several for each run.
        heads: list[Any] = self._settings.copy()
        for run in runs:
            heads += (*run.head, len(run.requests))
            for stream, requests in run.requests.items():
                heads += (stream, len(requests), *[each.origin.entry_id for each in requests])
        return [keys.GROUP, _pack(heads), *[body for run in runs for body in run.bodies]]
