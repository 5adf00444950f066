"""Replays the cancel stream, then follows it."""

import threading
from collections.abc import Callable
from typing import Any

import msgpack

from encoderq import keys
from encoderq_worker.broker.connection import Line, Link
from encoderq_worker.broker.streams import entry_order
from encoderq_worker.engine.request import Request
from encoderq_worker.frontend.cancel_set import Cancel, CancelSet, cancels_in, digest
from encoderq_worker.frontend.in_flight import Holdings

_BLOCK_MS = 500
_AT_ONCE = 1500
_START = [b"0-0", []]


class CancelFollower:
    def __init__(
        self,
        link: Link,
        holdings: Holdings,
        models: list[str],
        cancel: Callable[[list[Request]], None],
    ) -> None:
        self._link = link
        self._line = Line(link.redis)
        self._holdings = holdings
        self._cancel = cancel
        self._heard = link.script("cancel_delayed")
        self._celery_keys = [
            key
            for model in models
            for lane in keys.LANES
            for key in (keys.envelopes(model, lane), *keys.celery_lists(model, lane))
        ]
        # The last entry that was heard, and the opening of the line at which Redis still had it.
        self._last: list[Any] = _START
        self._opening = 0
        self._wants_replay = True
        # The same for other threads: the server, the entry's id, and the reads that found the end.
        self._position: tuple[bytes | None, str] = (None, "0-0")
        self._ends_found = 0
        self._moved = threading.Condition()
        #: Set once every cancel that was stored before the worker started has been heard.
        self.has_replayed = threading.Event()

    def run(self) -> None:
        while not self._link.closed.is_set():
            self._link.persist(self._follow)

    def replay_soon(self) -> None:
        """So that cancels which Redis no longer has are forgotten."""
        self._wants_replay = True

    def catch_up(self, server: bytes, entry_id: str) -> None:
        """Wait until this cancel of this server's, and so all before it, has been heard."""
        if (server, entry_id) == self._position:
            return

        def has_passed() -> bool:
            ours, last = self._position
            return ours == server and entry_order(last) >= entry_order(entry_id)

        with self._moved:
            # If the cancel or its server has gone since, a whole read to the end is as good.
            enough = self._ends_found + 2
            self._moved.wait_for(lambda: has_passed() or self._ends_found >= enough)

    def _follow(self) -> None:
        self._line.open()
        if self._opening != self._line.openings:
            # After a restart or a failover, new cancels can get ids below those that we have heard.
            entry_id = self._last[0]
            if self._line.ask("XRANGE", keys.CANCELS, entry_id, entry_id) != [self._last]:
                seconds, micros = map(int, self._line.ask("TIME"))
                self._holdings.rewind_cancels(seconds * 1000 + micros // 1000)
                self._last = _START
            self._opening = self._line.openings
            self._announce(is_at_end=False)
        if self._wants_replay:
            self._replay()
        entries = self._read(self._last, "BLOCK", _BLOCK_MS)
        if self._opening != self._line.openings:
            return
        cancels = _cancels(entries)
        if cancels and (covered := self._holdings.hear(cancels)):
            self._cancel(covered)
        self._last = entries[-1] if entries else self._last
        self._announce(is_at_end=len(entries) < _AT_ONCE)
        self._link.persist(lambda: self._tell_celery(cancels))

    def _replay(self) -> None:
        """The cancels so far stay in force until the new set is whole."""
        fresh, last = CancelSet(), _START
        while True:
            entries = self._read(last)
            fresh.add(cancels := _cancels(entries))
            self._tell_celery(cancels)
            last = entries[-1] if entries else last
            if len(entries) < _AT_ONCE:
                break
        if self._opening != self._line.openings:
            return
        self._last, self._wants_replay = last, False
        if covered := self._holdings.replace_cancels(fresh):
            self._cancel(covered)
        self._announce(is_at_end=False)
        self.has_replayed.set()

    def _read(self, after: list[Any], *blocking: str | int) -> list[Any]:
        read = self._line.ask(
            "XREAD", "COUNT", _AT_ONCE, *blocking, "STREAMS", keys.CANCELS, after[0]
        )
        return list(read[0][1]) if read else []

    def _announce(self, *, is_at_end: bool) -> None:
        if not self._wants_replay:
            with self._moved:
                self._position = self._line.server, self._last[0].decode()
                self._ends_found += is_at_end
                self._moved.notify_all()

    def _tell_celery(self, cancels: list[Cancel]) -> None:
        if cancels:
            ids = [value for field, value, _ in cancels if field == "id"]
            shared = [
                (digest((field, value)), at_ms if field == "job" else 0)
                for field, value, at_ms in cancels
                if field != "id"
            ]
            self._line.run(self._heard, self._celery_keys, [msgpack.packb([ids, shared])])


def _cancels(entries: list[Any]) -> list[Cancel]:
    return [
        cancel
        for entry_id, flat in entries
        for cancel in cancels_in(entry_id, zip(flat[::2], flat[1::2], strict=True))
    ]
