"""Claims one lane's entries, and turns them into requests."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import partial

import structlog

from encoderq import keys, queues
from encoderq.keys import LANES, Lane
from encoderq_worker.broker.celery_watcher import CeleryQueueWatcher
from encoderq_worker.broker.streams import (
    SUSPECT_DELIVERIES,
    Claim,
    Entry,
    Mode,
    PrefetchBudget,
    Streams,
    entry_order,
)
from encoderq_worker.core.errors import RequestFailure, timed_out
from encoderq_worker.frontend.context import FrontendContext
from encoderq_worker.frontend.leases import Leases
from encoderq_worker.frontend.prefetch import PrefetchLimiter
from encoderq_worker.frontend.protocols.base import Protocols
from encoderq_worker.frontend.request import Request

log = structlog.get_logger()

# A suspected poison message is tried alone this often before it is given up on.
_TRIES_ALONE = 2
_LOOK_FOR_EXPIRED_S, _STANDBY_LOOKS_S = 0.2, 3.0
# Every worker has followed a failover by then.
_LONGEST_SETTLING_S = 5.0
# A tenant that is not waited for is looked for this often: by a consumer whose budget is used up,
# and by a lane's first consumer once it has seen any tenant.
_POLL_MS = 20
_LOOK_FOR_PAUSE_S = 0.25
# How long a claim waits for an entry. Where several share a lane, each wakes half as often.
_BLOCK_MS = 250
_BUDGET_WHILE_PAUSED = PrefetchBudget(entries=64, bytes=1 << 18, most_per_entry=1 << 18)
# A light claim is of one small entry that has not waited. A standby rests after a few in a row.
_LIGHT_BYTES, _LIGHT_WAIT_MS = 2048, 5
_RESTS_S = 0, 0, 0, 0.01, 0.03, 0.1, 0.25


class Consumer:
    """Claims one lane's entries from Redis, within its prefetch budget, and parses them."""

    def __init__(
        self,
        context: FrontendContext,
        model: str,
        lane: Lane,
        protocols: Protocols,
        limiter: PrefetchLimiter,
        stopping: threading.Event,
    ) -> None:
        self._context = context
        self._model = model
        self._lane = lane
        self._protocols = protocols
        self._limiter = limiter
        self._stopping = stopping
        broker, config = context.broker, context.config
        block_ms = _BLOCK_MS * (2 if (config.frontends or 0) > len(LANES) else 1)
        waits = block_ms, block_ms if context.is_standby else _POLL_MS
        self._streams = Streams(broker, model, lane, context.consumer_name, config.lease_s, waits)
        self._watcher = CeleryQueueWatcher(broker, model, lane, stopping)
        self._leases = Leases(context)
        self._openings = 1
        self._reconnected_at = -math.inf
        self._look_for_expired_at = self._look_for_pause_at = 0.0
        #: Whether a suspected poison message waits, as of the last look.
        self.suspect_waits = False
        self._light_claims = 0
        self._clock_offsets_s: deque[float] = deque(maxlen=2)

    def close(self) -> None:
        """End the threads that watch Celery's lists, within seconds. `stopping` must be set."""
        self._watcher.arm()

    def claims(self) -> Iterator[Claim]:
        """Give claims until told to stop. Call `parse` on each before you ask for the next."""
        is_standby = self._context.is_standby
        look_every_s = _STANDBY_LOOKS_S if is_standby else _LOOK_FOR_EXPIRED_S
        self._watcher.start()
        while not self._stopping.is_set():
            mode: Mode
            budget = self._limiter.wait(_POLL_MS / 1000)
            if not (budget and budget.entries) and self._finds_pause():
                # A reader may wait for a dead worker's request before it reads any reply of ours.
                budget, mode = _BUDGET_WHILE_PAUSED, "only expired"
            elif budget:
                mode = "expired" if time.monotonic() >= self._look_for_expired_at else "new"
            else:
                continue
            if self._streams.is_drained:
                self._watcher.arm()
            with self._context.claim_pause.claiming():
                if self._stopping.is_set():
                    return
                if (claim := self._claim(budget, mode)).entries:
                    yield claim
            if mode == "expired" and not any(entry.is_taken_over for entry in claim.entries):
                self._look_for_expired_at = time.monotonic() + look_every_s
            if is_standby and self._lane == "live" and claim.entries:
                self._rest_after(claim)

    def claim_suspect(self) -> Claim:
        """Claim one suspected poison message. Any thread may, while claims are paused."""
        return self._claim(PrefetchBudget(1, 1, 1), "suspect")

    def parse(self, claim: Claim) -> list[Request]:
        """Give the requests that are to run. The others go straight to the writer."""
        context, now = self._context, time.monotonic()
        context.broker.clock_offset_s = clock_offset_s = min(self._clock_offsets_s)
        requests = [self._read(entry, claim, now, clock_offset_s) for entry in claim.entries]
        context.cancels.catch_up(claim.server, claim.last_cancel)
        to_run, ended = context.in_flight.add(requests)
        self._limiter.take(to_run + ended)
        resumed = [
            request
            for request, entry in zip(requests, claim.entries, strict=True)
            if entry.is_taken_over or b"delayed" in entry.fields
        ]
        for observer in context.observers if resumed else ():
            observer.resumed(resumed)
        if ended:
            context.engines[self._model].ended[self._lane].put(ended)
        return to_run

    def _rest_after(self, claim: Claim) -> None:
        """Leave light work to one front end, whose caches stay warm. Redis would go round all."""
        first = claim.entries[0].origin
        waited_ms = claim.now_ms - entry_order(first.entry_id)[0]
        if len(claim.entries) == 1 and first.size < _LIGHT_BYTES and waited_ms < _LIGHT_WAIT_MS:
            self._stopping.wait(_RESTS_S[self._light_claims])
            self._light_claims = min(self._light_claims + 1, len(_RESTS_S) - 1)
        else:
            self._light_claims = 0

    def _finds_pause(self) -> bool:
        """Whether replies wait for free memory in Redis. It looks only now and again."""
        if self._lane != "bulk" or time.monotonic() < self._look_for_pause_at:
            return False
        self._look_for_pause_at = time.monotonic() + _LOOK_FOR_PAUSE_S
        return any(request.is_paused for request in self._context.in_flight.snapshot())

    def _claim(self, budget: PrefetchBudget, mode: Mode) -> Claim:
        attempt = partial(self._try_to_claim, budget, mode)
        claim = self._context.broker.retry_forever(attempt, self._stopping)
        if mode != "new":
            self.suspect_waits = claim.suspect_waits
        # Redis read its clock before we read ours, so our deadlines are never the earlier ones.
        # The lesser of two readings keeps one delayed answer from making them much later.
        self._clock_offsets_s.append(time.monotonic() - claim.now_ms / 1000)
        return claim

    def _try_to_claim(self, budget: PrefetchBudget, mode: Mode) -> Claim:
        context, connection = self._context, self._streams.connection
        connection.open()
        if connection.openings > self._openings:
            self._reconnected_at = time.monotonic()
            self._clock_offsets_s.clear()  # it may be another server, with another clock
            active = queues.active(context.broker.redis, [self._model])
            self._leases.requeue_others(
                [y for x in active if x.lane == self._lane for y in x.streams]
            )
            self._openings, self._streams.is_drained = connection.openings, False
            mode = "expired" if mode == "new" else mode
        # While Redis was away nobody could renew a lease, so their owners get time to do it now.
        since_s = time.monotonic() - max(context.broker.failed_at, self._reconnected_at)
        is_settled = since_s > min(context.config.lease_s / 2, _LONGEST_SETTLING_S)
        return self._streams.claim(budget, mode, is_settled)

    def _read(self, entry: Entry, claim: Claim, now: float, clock_offset_s: float) -> Request:
        origin, fields, deliveries = entry.origin, entry.fields, entry.deliveries
        enqueued_ms = int(origin.entry_id.partition("-")[0])
        if entry.is_celery and keys.suffix_of(origin.stream):
            enqueued_ms = int(claim.now_ms)  # its time limit runs from here, and not from its move
        size = origin.size if len(fields) == 1 else sum(map(len, fields.values()))
        request = Request(origin, self._model, self._lane, size, enqueued_ms, claim.server, now)
        request.key, request.share = next(self._context.keys), entry.share
        request.is_celery = entry.is_celery
        protocol = self._protocols[entry.is_celery]
        try:
            if deliveries > SUSPECT_DELIVERIES + _TRIES_ALONE:
                protocol.identify(request, fields)
                why = f"{deliveries - 1} workers were lost while they held the request"
                request.dead_letter = why
                raise RequestFailure("worker_lost", why)
            protocol.read(request, fields)
            request.deadline = request.deadline_ms / 1000 + clock_offset_s
            if request.deadline <= now and not request.is_delayed:
                raise timed_out()
        except RequestFailure as failure:
            # A new one, since the traceback would keep the whole decoded request in memory.
            request.end(RequestFailure(failure.code, failure.message, failure.index))
        except Exception as error:  # noqa: BLE001 (one request must not end the worker)
            # Only the type: the message could quote the text.
            log.error("a request could not be read", entry=origin.name, error=type(error).__name__)
            request.end(RequestFailure("engine_error", "the worker failed to read the request"))
        if request.failure and not request.id:
            request.dead_letter = f"it has no readable id: {request.failure.message}"
        return request
