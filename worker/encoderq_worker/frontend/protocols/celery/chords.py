"""Counts many results towards their chords in one round trip, in the keys that Celery uses."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from celery.app.task import Context
from celery.backends.redis import CHORD_CLEANUP_LUA, CHORD_PART_RETURN_LUA

from encoderq.connection import lua
from encoderq_worker.broker.connection import Broker
from encoderq_worker.frontend.protocols.celery.canvas_app import CLAIM_S, CanvasApp
from encoderq_worker.frontend.protocols.celery.outbox import in_batches

_COUNT = f"local function part_return(KEYS, ARGV){CHORD_PART_RETURN_LUA}end\n"
_COUNT += lua("encoderq_worker.broker", "chords")
# For so long, as in Celery, a result that comes again does not start its chord anew.
_DONE_S = 300

#: There is no more to do; Celery's own `on_chord_part_return` must go on from here.
COUNTED, FOR_CELERY = 0, 1


class ChordPart(NamedTuple):
    """A task of a chord's header, with its state and its value or exception."""

    context: Context
    state: str
    value: Any


class Chords:
    def __init__(self, app: CanvasApp, broker: Broker) -> None:
        self._app = app
        self._broker = broker
        self._token = os.urandom(16).hex()

    def row(self, part: ChordPart) -> list[Any]:
        """A part as `count` takes it."""
        backend, (context, state, value) = self._app.backend, part
        encoded = backend.encode([1, context.id, state, backend.encode_result(value, state)])
        place = "+inf" if context.group_index is None else context.group_index
        times = (backend.chord_expires or 0, backend._chord_result_expires, 2 * CLAIM_S)
        keys = self._keys(context.group, ".j", ".t", ".s", ".d", "", ".c")
        return [*keys, context.id, encoded, 1, place, *times, self._token]

    def count(self, rows: Sequence[list[Any]]) -> list[int | list[bytes]]:
        """Count parts. Each gets `COUNTED`, `FOR_CELERY`, or all parts of a chord we claimed."""
        verdicts = in_batches(self._broker, partial(self._app.results_redis.eval, _COUNT, 0), rows)
        return [FOR_CELERY if isinstance(each, Exception) else each for each in verdicts]

    def values(self, parts: list[bytes]) -> list[Any]:
        """The results of a chord's header. It raises `ChordError` if a part has failed."""
        backend = self._app.backend
        return [backend._unpack_chord_result(part, backend.decode) for part in parts]

    def close(self, groups: Sequence[str]) -> None:
        """Delete the keys of claimed chords whose bodies have been sent."""
        writes = self._app.results_redis.pipeline(transaction=False)
        for group in groups:
            keys = self._keys(group, ".c", ".j", ".t", ".s", ".d")
            writes.eval(CHORD_CLEANUP_LUA, len(keys), *keys, self._token, _DONE_S)
        writes.execute()

    def give_up_claim(self, group: str) -> None:
        self._app.results_redis.delete(*self._keys(group, ".c"))

    def is_stuck(self, group: str) -> bool:
        """Whether a complete chord's body was never sent, as when its worker died."""
        reads = self._app.results_redis.pipeline(transaction=False)
        reads.zcard(*self._keys(group, ".j")).mget(self._keys(group, ".s", ".t"))
        returned, (size, more) = reads.execute()
        return size is not None and bool(returned == int(size) + int(more or 0))

    def _keys(self, group: str, *suffixes: str) -> list[bytes]:
        return [self._app.backend.get_key_for_group(group, suffix) for suffix in suffixes]
