"""Keeps bulk replies in the worker while Redis is over its memory limit.

Redis would take them all, since the script that writes them must work when it is full. But a reply
can be hundreds of times the size of its request, so an unread backlog would have no bound.
"""

import math
import time
from itertools import compress
from typing import NamedTuple

import structlog

from encoderq_worker.broker.streams import entry_order
from encoderq_worker.core.errors import cancelled, timed_out
from encoderq_worker.frontend.context import FrontendContext
from encoderq_worker.frontend.protocols.base import Outcome
from encoderq_worker.frontend.request import Request

log = structlog.get_logger()

# As a multiple of maxmemory. Above 1, so that a Redis full of requests has space for first replies,
# and so that clients are refused, and read what they have left unread, before anything pauses.
_PAUSE_AT = 1.1
# Other workers write too, so each takes only a share of what is left, or of the limit, at a time.
_SHARE_OF_FREE, _SHARE_OF_LIMIT, _LEAST_BYTES = 1 / 8, 1 / 64, 1 << 16
_MEASURE_EVERY_S = 0.25
_LOG_EVERY_S = 30.0
RETRY_S = 0.03


class _Written(NamedTuple):
    place: tuple[int, int]
    key: str


class BulkPause:
    """Holds one writer's bulk replies. It lets through all that has failed, or frees memory.

    Celery's results pass too: reading one does not delete it, so their pause would never end.
    """

    def __init__(self, context: FrontendContext) -> None:
        self._context = context
        self._waiting: dict[Request, Outcome] = {}
        self._allowed_bytes = 0.0
        self._measure_at = self._look_for_ends_at = self._log_at = 0.0
        self._last_written: list[_Written] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def admits(self, request: Request, outcome: Outcome) -> bool:
        """Whether a bulk reply may be written now. If not, it is kept until `release` gives it."""
        size = len(outcome.body)
        if request.failure or size <= request.size:
            return True
        if outcome.kind != "reply" or not self._context.config.pause_bulk:
            return True
        is_measured = time.monotonic() < self._measure_at
        if is_measured and not self._waiting and size <= self._allowed_bytes:
            self._allowed_bytes -= size
            return True
        request.output.parts.clear()
        self._waiting[request] = outcome
        return False

    def release(self) -> dict[Request, Outcome]:
        """The oldest of the kept outcomes that may be written now."""
        if not self._waiting:
            return {}
        broker = self._context.broker
        memory = broker.retry_forever(lambda: broker.redis.info("memory"))
        limit = memory.get("maxmemory") or math.inf
        used = memory["used_memory"] - memory.get("mem_not_counted_for_evict", 0)
        free_bytes = _PAUSE_AT * limit - used
        allowed = max(_SHARE_OF_FREE * free_bytes, _SHARE_OF_LIMIT * limit, _LEAST_BYTES)
        # If our last replies have been read, the memory is taken by something else, and waiting
        # would free none. And a reader may be waiting for an older reply than those that it has.
        self._last_written = broker.retry_forever(self._unread) if free_bytes <= 0 else []
        first_unread = min((each.place for each in self._last_written), default=(math.inf, 0))

        released: dict[Request, Outcome] = {}
        for request in sorted(self._waiting, key=_place):
            size = len(self._waiting[request].body)
            if (released and size > allowed) or _place(request) >= first_unread:
                break
            released[request] = outcome = self._waiting.pop(request)
            request.is_paused = False
            allowed -= size
            self._last_written.append(_Written(_place(request), outcome.key))
        self._allowed_bytes = min(allowed, free_bytes)
        self._measure_at = time.monotonic() + _MEASURE_EVERY_S
        if not released:
            self._note_pause(used, limit)
        return released

    def end_unwanted(self) -> list[Request]:
        """Gives those kept requests that have since been cancelled, or have run out of time."""
        if not self._waiting or (now := time.monotonic()) < self._look_for_ends_at:
            return []
        self._look_for_ends_at = now + _MEASURE_EVERY_S
        covered = self._context.in_flight.cancelled(list(self._waiting))
        ended = [each for each in self._waiting if each in covered or each.deadline <= now]
        for request in ended:
            del self._waiting[request]
            request.is_paused = False
            request.end(cancelled() if request in covered else timed_out())
        return ended

    def _unread(self) -> list[_Written]:
        reads = self._context.broker.redis.pipeline(transaction=False)
        for each in self._last_written:
            reads.exists(each.key)
        return list(compress(self._last_written, reads.execute()))

    def _note_pause(self, used: int, limit: float) -> None:
        for request in self._waiting:
            request.is_paused = True
        if (now := time.monotonic()) >= self._log_at:
            self._log_at = now + _LOG_EVERY_S
            log.warning(
                "bulk work is paused, because Redis is over its memory limit (maxmemory); it goes "
                "on as replies are read or expire",
                model=next(iter(self._waiting)).model,
                used_bytes=used,
                maxmemory=limit,
            )


def _place(request: Request) -> tuple[int, int]:
    return entry_order(request.origin.entry_id)
