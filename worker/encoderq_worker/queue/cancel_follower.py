"""Replays the cancel stream, then follows it."""

import threading
from collections.abc import Callable

from encoderq import keys
from encoderq_worker.queue.holdings import Holdings
from encoderq_worker.queue.link import Link
from encoderq_worker.queue.streams import entry_order
from encoderq_worker.request import Request
from encoderq_worker.tasks.fields import MAX_LABEL_CHARS

_FIELDS = {b"id": "id", b"job": "job", b"stamp": "stamp"}
_BLOCK_MS = 500
_AT_ONCE = 10_000


class CancelFollower:
    def __init__(
        self,
        link: Link,
        holdings: Holdings,
        models: list[str],
        cancel: Callable[[list[Request]], None],
    ) -> None:
        self._link = link
        self._holdings = holdings
        self._cancel = cancel
        self._heard = link.script("heard")
        self._celery_keys = [
            key
            for model in models
            for lane in keys.LANES
            for key in (keys.envelopes(model, lane), *keys.celery_lists(model, lane))
        ]
        self._last = "0-0"
        self._empty_reads = 0
        self._moved = threading.Condition()

    def run(self) -> None:
        while not self._link.closed.is_set():
            self._follow()

    def catch_up(self, entry_id: str) -> None:
        """Wait until this cancel, and so all before it, has been heard."""
        if entry_id == self._last:
            return
        with self._moved:
            # If the cancel has been deleted since, a whole read that finds nothing is as good.
            wanted, enough_reads = entry_order(entry_id), self._empty_reads + 2
            self._moved.wait_for(
                lambda: entry_order(self._last) >= wanted or self._empty_reads >= enough_reads
            )

    def _follow(self) -> None:
        read = self._link.persist(
            lambda: self._link.redis.xread({keys.CANCELS: self._last}, _AT_ONCE, _BLOCK_MS)
        )
        entries = read[0][1] if read else []
        cancels = [
            (_FIELDS[field], value.decode(errors="replace"), entry_order(entry_id.decode())[0])
            for entry_id, fields in entries
            for field, value in fields.items()
            if field in _FIELDS and 0 < len(value) <= 4 * MAX_LABEL_CHARS
        ]
        if cancels and (covered := self._holdings.hear(cancels)):
            self._cancel(covered)
        with self._moved:
            if entries:
                self._last = entries[-1][0].decode()
            else:
                self._empty_reads += 1
            self._moved.notify_all()
        if cancels:
            ids = [value for field, value, _ in cancels if field == "id"]
            arguments = [int(len(ids) < len(cancels)), *ids]
            self._link.persist(lambda: self._heard(self._celery_keys, arguments))
