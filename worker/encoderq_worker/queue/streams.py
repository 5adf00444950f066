"""Claims entries from one lane's streams."""

from typing import Literal, NamedTuple

import redis

from encoderq import keys
from encoderq.keys import Lane
from encoderq_worker.queue.line import Command, Line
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
        self._line = Line(link.redis)
        self._names = keys.streams(model, lane)
        self._keys = [*self._names, *keys.celery_lists(model, lane)]
        self._consumer = consumer
        self._lease_ms = round(lease_s * 1000)
        self._wait: Command = (
            *("XREADGROUP", "GROUP", keys.GROUP, consumer, "COUNT", 1, "BLOCK", _BLOCK_MS),
            *("STREAMS", *self._names, *">" * len(self._names)),
        )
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
        arguments = (
            keys.GROUP,
            self._consumer,
            *allowance,
            mode,
            self._lease_ms,
            SUSPECT_DELIVERIES,
        )
        # Lua cannot block. Sent right behind a read that does, it costs no second round trip.
        before = [self._wait] if mode == "new" and self.is_drained else []
        *woken, answer = self._line.run_after(before, self._claim, self._keys, arguments)

        now_ms, last_cancel, suspect_waits, more_may_wait, claimed = answer
        self.is_drained = mode != "suspect" and not more_may_wait
        entries = [
            Entry(Origin(stream.decode(), entry_id.decode()), _as_map(flat), 1, False)
            for streams in woken
            for stream, read in streams or []
            for entry_id, flat in read
        ]
        for number, entry_id, deliveries, flat in claimed:
            origin = Origin(self._names[number], entry_id.decode())
            entries.append(Entry(origin, _as_map(flat), abs(deliveries), deliveries < 0))
        return Claim(entries, float(now_ms), last_cancel.decode(), bool(suspect_waits))


def _as_map(flat: list[bytes]) -> dict[bytes, bytes]:
    # Nearly every entry has one field.
    return {flat[0]: flat[1]} if len(flat) == 2 else dict(zip(flat[::2], flat[1::2], strict=True))


def entry_order(entry_id: str) -> tuple[int, int]:
    """An entry id's milliseconds and sequence number."""
    milliseconds, _, sequence = entry_id.partition("-")
    return int(milliseconds), int(sequence)
