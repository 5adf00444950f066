"""Claims entries from one lane's streams."""

import hashlib
import threading
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import redis
from msgspec import Struct

from encoderq import keys
from encoderq.keys import Lane
from encoderq_worker.broker.connection import Broker, Command, DedicatedConnection
from encoderq_worker.core.threads import start_thread

# An entry delivered this often without an outcome may be what killed its workers.
SUSPECT_DELIVERIES = 2
# As in commit.lua.
_END_BYTES = 512
# As in claim.lua.
_USUAL = b"request", b"envelope"

Mode = Literal["new", "expired", "only expired", "suspect"]


class Origin(Struct, frozen=True, gc=False, cache_hash=True):
    """The stream entry that a request was read from."""

    stream: str
    entry_id: str
    #: Its size and both ends, which hold the request's id. A Redis that has lost the entry may give
    #: its id to another.
    size: int = 0
    ends: bytes = b""

    @property
    def name(self) -> tuple[str, str]:
        """What a log may show of it."""
        return self.stream, self.entry_id

    @property
    def digest(self) -> str:
        data = b"%d%b%b" % (self.size, self.ends[:_END_BYTES], self.ends[-_END_BYTES:])
        return hashlib.sha1(data, usedforsecurity=False).hexdigest()


class PrefetchBudget(NamedTuple):
    """How much one claim may take. No entry counts for more than `most_per_entry` of the bytes."""

    entries: int
    bytes: int
    most_per_entry: int


class Entry(Struct, frozen=True, gc=False):
    origin: Origin
    fields: dict[bytes, bytes]
    deliveries: int
    is_taken_over: bool


class Claim(NamedTuple):
    """The entries that one call claimed, and what Redis told with them."""

    entries: list[Entry]
    server: bytes
    now_ms: float
    last_cancel: str
    suspect_waits: bool


class Streams:
    def __init__(
        self, broker: Broker, model: str, lane: Lane, consumer: str, lease_s: float, block_ms: int
    ) -> None:
        self.connection = DedicatedConnection(broker.redis)
        self.names = keys.streams(model, lane)
        self._keys = [*self.names, *keys.celery_lists(model, lane)]
        self._consumer = consumer
        self._lease_ms = round(lease_s * 1000)
        self._wait: Command = (
            *("XREADGROUP", "GROUP", keys.GROUP, consumer, "COUNT", 1, "BLOCK", block_ms),
            *("STREAMS", *self.names, *">" * len(self.names)),
        )
        self._claim = broker.script("claim")
        self._groups = broker.script("groups")
        #: Whether the last claim left nothing behind.
        self.is_drained = False

    def claim(self, budget: PrefetchBudget, mode: Mode, is_settled: bool) -> Claim:
        """Claim entries. In the mode `new`, wait a moment for one if there is none.

        Unless Redis `is_settled` after an outage, only what was requeued is taken over.
        """
        try:
            return self._claim_once(budget, mode, is_settled)
        except redis.ResponseError as error:
            if "NOGROUP" not in str(error) and "UNBLOCKED" not in str(error):
                raise
            self._groups(self.names, [keys.GROUP])
            return self._claim_once(budget, mode, is_settled)

    def _claim_once(self, budget: PrefetchBudget, mode: Mode, is_settled: bool) -> Claim:
        arguments = (
            keys.GROUP,
            self._consumer,
            budget.entries,
            min(budget.bytes, self.connection.bytes_a_call),
            budget.most_per_entry,
            mode,
            self._lease_ms,
            SUSPECT_DELIVERIES,
            int(is_settled),
        )
        # Lua cannot block. Sent right behind a read that does, it costs no second round trip.
        before = [self._wait] if mode == "new" and self.is_drained else []
        *woken, answer = self.connection.run_after(before, self._claim, self._keys, arguments)

        now_ms, last_cancel, suspect_waits, more_may_wait, claimed = answer
        self.is_drained = mode in ("new", "expired") and not more_may_wait
        entries = [
            _entry(stream.decode(), entry_id, 1, flat)
            for streams in woken
            for stream, read in streams or []
            for entry_id, flat in read
        ]
        values = iter(claimed)
        entries += [
            _entry(self.names[n], entry_id, deliveries, x if type(x) is list else (_USUAL[n], x))
            for n, entry_id, deliveries, x in zip(values, values, values, values, strict=True)
        ]
        server, last_cancel = self.connection.server, last_cancel.decode()
        return Claim(entries, server, float(now_ms), last_cancel, bool(suspect_waits))


def _entry(stream: str, entry_id: bytes, deliveries: int, flat: Sequence[bytes]) -> Entry:
    size = len(value := flat[1])
    ends = value if size <= 2 * _END_BYTES else value[:_END_BYTES] + value[-_END_BYTES:]
    origin = Origin(stream, entry_id.decode(), size, ends)
    # Nearly every entry has one field.
    fields = {flat[0]: value} if len(flat) == 2 else dict(zip(flat[::2], flat[1::2], strict=True))
    return Entry(origin, fields, abs(deliveries), deliveries < 0)


def entry_order(entry_id: str) -> tuple[int, int]:
    """An entry id's milliseconds and sequence number."""
    milliseconds, _, sequence = entry_id.partition("-")
    return int(milliseconds), int(sequence)


_BLOCK_S = 3


class CeleryQueueWatcher:
    """Wakes a consumer for a Celery message, by moving that one message to the stream.

    Redis cannot wait on a stream and a list at once. The consumer moves the rest as it claims.
    """

    def __init__(self, broker: Broker, model: str, lane: Lane, stopping: threading.Event) -> None:
        self._broker = broker
        self._name = f"{model}.{lane}.celery-watcher"
        self._stopping = stopping
        self._notify = broker.script("notify")
        self._armed = {name: threading.Event() for name in keys.celery_lists(model, lane)}
        self._keys = [keys.envelopes(model, lane), *self._armed]

    def start(self) -> None:
        for name in self._armed:
            start_thread(self._name, partial(self._watch, name))

    def arm(self) -> None:
        """Start watching, since the consumer has emptied the lists and is about to wait."""
        for armed in self._armed.values():
            if not armed.is_set():
                armed.set()

    def _watch(self, name: str) -> None:
        armed = self._armed[name]
        while armed.wait() and not self._stopping.is_set():
            armed.clear()
            if self._broker.retry_forever(partial(self._has_message, name), self._stopping):
                self._broker.retry_forever(self._move_one, self._stopping)

    def _has_message(self, name: str) -> bool:
        try:
            # Back to where it was, so that nothing is lost with this connection.
            return self._broker.redis.blmove(name, name, _BLOCK_S, "RIGHT", "RIGHT") is not None
        except redis.ResponseError:
            # A full Redis refuses this. The consumer still finds messages, each time its wait ends.
            return False

    def _move_one(self) -> None:
        if not self._stopping.is_set():
            self._notify(self._keys)
