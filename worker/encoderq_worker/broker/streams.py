"""Claims entries from one lane's streams."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import redis
import structlog
from msgspec import Struct

from encoderq import keys
from encoderq.keys import Lane
from encoderq_worker.broker.connection import Broker, Command, DedicatedConnection
from encoderq_worker.core.types import DEFAULT_SHARE, Share

log = structlog.get_logger()

# An entry delivered this often without an outcome may be what killed its workers.
SUSPECT_DELIVERIES = 2
# As in commit.lua.
_END_BYTES = 512
# As in claim.lua.
_SMALL_BYTES = 1024
# A wait costs Redis time for each stream, so it covers only so many tenants'. Others are polled.
_MOST_WATCHED = 32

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
    #: So much more goes to tenants that got none of that, and are not `well_supplied`.
    reserve_entries: int = 0
    reserve_bytes: int = 0
    well_supplied: Mapping[str, bool] = {}
    #: By tenant: how many tokens more its finished requests had than claims had taken them for.
    corrections: Mapping[str, float] = {}


class Entry(Struct, frozen=True, gc=False):
    origin: Origin
    fields: dict[bytes, bytes]
    deliveries: int
    is_taken_over: bool
    is_celery: bool
    share: Share


class Claim(NamedTuple):
    """The entries that one call claimed, and what Redis told with them."""

    entries: list[Entry]
    server: bytes
    now_ms: float
    last_cancel: str
    suspect_waits: bool


class _Stream(NamedTuple):
    key: str
    share: Share
    is_celery: bool


class Streams:
    """One lane's streams: the default tenant's two, and one for each other tenant."""

    def __init__(
        self,
        broker: Broker,
        model: str,
        lane: Lane,
        consumer: str,
        lease_s: float,
        block_ms: tuple[int, int],
    ) -> None:
        """Set it up. `block_ms` is a claim's longest wait: before tenants are seen, and after."""
        self.connection = DedicatedConnection(broker.redis)
        self._names = keys.streams(model, lane)
        self._keys = [*self._names, *keys.celery_lists(model, lane)]
        self._consumer = consumer
        self._lease_ms = round(lease_s * 1000)
        self._block_ms = block_ms
        # The tenants' streams that were last claimed from, the latest last, each with the number
        # of entries that the next claim may read at once.
        self._watched: dict[str, int] = {}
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
            if "NOGROUP" not in str(error):
                raise
            self._groups(self._names, [keys.GROUP])
            return self._claim_once(budget, mode, is_settled)

    def _claim_once(self, budget: PrefetchBudget, mode: Mode, is_settled: bool) -> Claim:
        budget = budget._replace(bytes=min(budget.bytes, self.connection.bytes_a_call))
        limits = budget, self._watched
        arguments = (
            *(keys.GROUP, self._consumer, msgspec.msgpack.encode(limits), mode),
            *(self._lease_ms, SUSPECT_DELIVERIES, int(is_settled)),
        )
        # Lua cannot block. Sent right behind a read that does, it costs no second round trip.
        before = [self._wait()] if mode == "new" and self.is_drained and budget.entries else []
        *woken, answer = self.connection.run_after(before, self._claim, self._keys, arguments)

        now_ms, last_cancel, suspect_waits, more_may_wait, invalid_names, flat, claimed = answer
        self.is_drained = mode in ("new", "expired") and not more_may_wait
        if invalid_names:
            log.warning(f"a tenant is not served, since its name is not {keys.NAME_RULE}")
        weights = dict(zip(flat[::2], flat[1::2], strict=True))
        entries = self._woken_by(woken[0], weights) if woken else []
        streams = {n: self._stream(flat[2 * n], weights) for n in dict.fromkeys(claimed[::4])}
        values = iter(claimed)
        entries += [
            _entry(streams[n], entry_id, deliveries, fields)
            for n, entry_id, deliveries, fields in zip(values, values, values, values, strict=True)
        ]
        if self._watched:
            self._plan_first_steps(entries)
        server, last_cancel = self.connection.server, last_cancel.decode()
        return Claim(entries, server, float(now_ms), last_cancel, bool(suspect_waits))

    def _plan_first_steps(self, entries: list[Entry]) -> None:
        """While a stream's entries are small, its steps go on doubling from claim to claim."""
        large = {x.origin.stream for x in entries if x.origin.size >= _SMALL_BYTES}
        for key, count in Counter([x.origin.stream for x in entries]).items():
            if key in self._watched and key not in large:
                self._watched[key] = 2 * count

    def _wait(self) -> Command:
        names, block_ms = [*self._names, *self._watched], self._block_ms[bool(self._watched)]
        return (
            *("XREADGROUP", "GROUP", keys.GROUP, self._consumer, "COUNT", 1, "BLOCK", block_ms),
            *("STREAMS", *names, *">" * len(names)),
        )

    def _woken_by(self, answer: Any, weights: dict[bytes, bytes]) -> list[Entry]:
        if isinstance(answer, Exception):
            if not self._watched and "UNBLOCKED" not in str(answer):
                raise answer
            self._watched.clear()  # a stream has been deleted
            return []
        return [
            _entry(self._stream(key, weights), entry_id, 1, fields)
            for key, read in answer or []
            for entry_id, fields in read
        ]

    def _stream(self, key: bytes, weights: dict[bytes, bytes]) -> _Stream:
        """Describe a stream that an entry came from, and watch it from now on."""
        name, weight = key.decode(), float(weights.get(key, DEFAULT_SHARE.weight))
        if tenant := keys.suffix_of(name):
            self._watched.pop(name, None)
            self._watched[name] = 1
            if len(self._watched) > _MOST_WATCHED:
                del self._watched[next(iter(self._watched))]
        return _Stream(name, Share(tenant or keys.DEFAULT_TENANT, weight), name == self._names[1])


def _entry(
    stream: _Stream, entry_id: bytes, deliveries: int, found: bytes | Sequence[bytes]
) -> Entry:
    key, share, is_celery = stream
    if isinstance(found, bytes):
        value, fields = found, {b"envelope" if is_celery else b"request": found}
    else:
        value, fields = found[1], dict(zip(found[::2], found[1::2], strict=True))
        # A tenant's one stream holds its Celery tasks too.
        is_celery = is_celery or (found[0] == b"envelope" and keys.suffix_of(key) != "")
    size = len(value)
    ends = value if size <= 2 * _END_BYTES else value[:_END_BYTES] + value[-_END_BYTES:]
    origin = Origin(key, entry_id.decode(), size, ends)
    return Entry(origin, fields, abs(deliveries), deliveries < 0, is_celery, share)


def entry_order(entry_id: str) -> tuple[int, int]:
    """An entry id's milliseconds and sequence number."""
    milliseconds, _, sequence = entry_id.partition("-")
    return int(milliseconds), int(sequence)
