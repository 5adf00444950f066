"""Removes what would otherwise grow without end: old cancels, dead consumers and empty streams."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, product
from typing import Any

import structlog

from encoderq import keys, queues
from encoderq.queues import Queue
from encoderq_worker.broker.connection import Broker
from encoderq_worker.broker.streams import entry_order
from encoderq_worker.frontend.cancel_set import CancelSet, Label, cancels_in
from encoderq_worker.frontend.in_flight import InFlightRequests
from encoderq_worker.frontend.protocols.unpacking import salvage

log = structlog.get_logger()

CANCELS_KEPT_MS = 24 * 3600 * 1000
SWEEP_EVERY_S = 600.0
# A cancel may come before its request, so younger requests than the cancels that expire count too.
_STALE_MS = CANCELS_KEPT_MS // 2
# Reading stale queues is slow, so one worker does it, this seldom.
_READ_QUEUES_EVERY_S = 3600
_MOST_AT_ONCE, _BYTES_AT_ONCE = 1024, 1 << 20
# A worker that holds this many cancels more than Redis does reads them anew.
_MOST_SPARE_CANCELS = 100_000


class Maintenance:
    def __init__(
        self,
        broker: Broker,
        in_flight: InFlightRequests,
        models: Collection[str],
        envelope_labels: Callable[[bytes], Iterable[Label]],
        replay_cancels: Callable[[], None],
    ) -> None:
        """Set it up. `envelope_labels` gives the labels by which a Celery message is cancelled."""
        self._redis = broker.redis
        self._in_flight = in_flight
        self._envelope_labels = envelope_labels
        self._replay_cancels = replay_cancels
        self._models = models
        self._idle_tenants = broker.script("idle_tenants")
        self._trim = broker.script("trim")
        self._consumers = broker.script("consumers")

    def sweep(self, silent_s: float = SWEEP_EVERY_S) -> None:
        models, silent_ms = list(self._models), round(silent_s * 1000)
        streams = {key for queue in queues.active(self._redis, models) for key in queue.streams}
        for lane in product(models, keys.LANES):
            idle = [keys.idle_tenants(*lane), keys.requests(*lane)]
            streams.update(map(bytes.decode, self._idle_tenants(idle, [silent_ms])))
        self._consumers(list(streams), [keys.GROUP, silent_ms])
        now_ms = self._redis.time()[0] * 1000
        if self._oldest_cancel_ms(now_ms) < (before_ms := now_ms - CANCELS_KEPT_MS):
            self._expire_cancels(before_ms, now_ms - _STALE_MS)
        oldest_ms = min(self._oldest_cancel_ms(now_ms), before_ms)
        known = self._in_flight.forget_cancels_before(oldest_ms)
        if known > self._redis.xlen(keys.CANCELS) + _MOST_SPARE_CANCELS:
            self._replay_cancels()

    def _oldest_cancel_ms(self, if_none: int) -> int:
        oldest = self._redis.xrange(keys.CANCELS, count=1)
        return entry_order(oldest[0][0].decode())[0] if oldest else if_none

    def _expire_cancels(self, before_ms: int, stale_ms: int) -> None:
        # Cancels are for every model, also for one whose workers are all down.
        found = queues.search(self._redis)
        arguments = [before_ms, stale_ms, _READ_QUEUES_EVERY_S]
        if stale := [found[number] for number in self._trim(queues.keys_of(found), arguments)]:
            log.warning(
                "requests have been queued for over 12 hours; unless they are meant to wait, serve "
                "their model or run encoderq drop",
                models=sorted({queue.model for queue in stale}),
            )
            needed = CancelSet()
            # Also the lanes' other queues, and last, since a Celery task may move to one meanwhile.
            lanes = {queue[:2] for queue in stale}
            for queue in (each for each in found if each[:2] in lanes):
                for labels in self._queued_labels(queue, stale_ms):
                    needed.add((field, value, 1) for field, value in labels)
            self._delete_cancels(before_ms, needed)

    def _queued_labels(self, queue: Queue, stale_ms: int) -> Iterator[Iterable[Label]]:
        """Give the labels of a queue's requests, read in the order in which messages move."""
        # A Celery task in a tenant's stream is older than its entry.
        for _, fields in self._entries(queue.streams[0], "+" if queue.suffix else stale_ms):
            if b"envelope" in fields:
                yield self._envelope_labels(fields[b"envelope"])
            found = salvage(fields.get(b"request", b""), "id", "job").items()
            yield [(name, x.decode(errors="replace")) for name, x in found if type(x) is bytes]
        if queue.suffix:
            return
        stream = keys.envelopes(queue.model, queue.lane)
        envelopes = chain(
            *map(self._messages, queue.lists),
            (fields.get(b"envelope", b"") for _, fields in self._entries(stream, "+")),
            (envelope for _, envelope in self._redis.hscan_iter(f"{stream}:delayed")),
            (fields.get(b"envelope", b"") for _, fields in self._entries(stream, "+")),
        )
        yield from map(self._envelope_labels, envelopes)

    def _delete_cancels(self, before_ms: int, needed: CancelSet) -> None:
        after = "-"
        while entries := self._redis.xrange(keys.CANCELS, after, before_ms - 1, _MOST_AT_ONCE):
            asked = [
                (entry_id, (field, value))
                for entry_id, fields in entries
                for field, value, _ in cancels_in(entry_id, fields.items())
            ]
            times = needed.latest([label for _, label in asked])
            kept = {entry_id for (entry_id, _), at in zip(asked, times, strict=True) if at >= 0}
            if unneeded := [entry_id for entry_id, _ in entries if entry_id not in kept]:
                self._redis.xdel(keys.CANCELS, *unneeded)
            after = f"({entries[-1][0].decode()}"

    def _entries(self, stream: str, until: int | str) -> Iterator[Any]:
        after, count = "-", 1
        is_stream = self._redis.type(stream) == b"stream"
        while is_stream and (entries := self._redis.xrange(stream, after, until, count)):
            yield from entries
            after = f"({entries[-1][0].decode()}"
            count = _next_count(
                [value for _, fields in entries for value in fields.values()], count
            )

    def _messages(self, name: str) -> Iterator[bytes]:
        """From the end that is pushed to, so that pushes and pops make it skip none."""
        first, count = 0, 1
        is_list = self._redis.type(name) == b"list"
        while is_list and (messages := self._redis.lrange(name, first, first + count - 1)):
            yield from messages
            first, count = first + len(messages), _next_count(messages, count)


def _next_count(read: list[bytes], count: int) -> int:
    """How many entries to read next, by the sizes of the last ones."""
    fitting = count * _BYTES_AT_ONCE // (1 + sum(map(len, read)))
    return max(min(fitting, 2 * count, _MOST_AT_ONCE), 1)
