"""Claims entries from one lane's streams."""

from typing import Any, Literal, NamedTuple

import redis

from encoderq import keys
from encoderq.keys import Lane
from encoderq_worker.queue.link import Link
from encoderq_worker.request import Origin

# An entry delivered this often without an outcome may be what killed its workers.
SUSPECT_DELIVERIES = 2
_BLOCK_MS = 250

Mode = Literal["new", "lapsed", "suspect"]


class Allowance(NamedTuple):
    """No entry counts for more than `heaviest` of the bytes."""

    entries: int
    bytes: int
    heaviest: int


class Entry(NamedTuple):
    origin: Origin
    fields: dict[bytes, bytes]
    deliveries: int
    is_taken_over: bool


class Claim(NamedTuple):
    entries: list[Entry]
    now_ms: float
    last_cancel: str
    suspect_waits: bool


class Streams:
    def __init__(self, link: Link, model: str, lane: Lane, consumer: str, lease_s: float) -> None:
        self._redis = link.redis
        self._names = keys.streams(model, lane)
        self._keys = [*self._names, *keys.celery_lists(model, lane)]
        self._consumer = consumer
        self._lease_ms = round(lease_s * 1000)
        self._claim = link.script("claim")
        self._groups = link.script("groups")
        #: Whether the last claim left nothing behind.
        self.is_drained = False

    def claim(self, allowance: Allowance, mode: Mode) -> Claim:
        """In the mode `new`, waits a moment for an entry if there is none."""
        try:
            return self._claim_once(allowance, mode)
        except redis.ResponseError as error:
            if "NOGROUP" not in str(error) and "UNBLOCKED" not in str(error):
                raise
            self._groups(self._names, [keys.GROUP])
            return self._claim_once(allowance, mode)

    def _claim_once(self, allowance: Allowance, mode: Mode) -> Claim:
        arguments = [keys.GROUP, self._consumer, *allowance, mode]
        arguments += [self._lease_ms, SUSPECT_DELIVERIES]
        woken: list[Any] = []
        if mode == "new" and self.is_drained:
            # Lua cannot block. Sent right behind a read that does, it costs no second round trip.
            pipeline = self._redis.pipeline(transaction=False)
            streams = dict.fromkeys(self._names, ">")
            pipeline.xreadgroup(keys.GROUP, self._consumer, streams, count=1, block=_BLOCK_MS)
            pipeline.evalsha(self._claim.sha, len(self._keys), *self._keys, *arguments)
            woken, answer = pipeline.execute(raise_on_error=False)
            if isinstance(woken, Exception):
                raise woken
            if isinstance(answer, Exception):
                answer = self._claim(self._keys, arguments)
        else:
            answer = self._claim(self._keys, arguments)

        now_ms, last_cancel, suspect_waits, more_may_wait, claimed = answer
        self.is_drained = mode != "suspect" and not more_may_wait
        entries = [
            Entry(Origin(stream.decode(), entry_id.decode()), fields, 1, False)
            for stream, read in woken or []
            for entry_id, fields in read
        ]
        for number, entry_id, deliveries, flat in claimed:
            origin = Origin(self._names[number], entry_id.decode())
            fields = dict(zip(flat[::2], flat[1::2], strict=True))
            entries.append(Entry(origin, fields, abs(deliveries), deliveries < 0))
        return Claim(entries, float(now_ms), last_cancel.decode(), bool(suspect_waits))


def entry_order(entry_id: str) -> tuple[int, int]:
    """An entry id's milliseconds and sequence number."""
    milliseconds, _, sequence = entry_id.partition("-")
    return int(milliseconds), int(sequence)
