"""Replays the cancel stream, then follows it."""

import threading
from collections.abc import Callable, Collection
from typing import Any

import msgpack

from encoderq import keys
from encoderq_worker.broker.connection import Broker, DedicatedConnection
from encoderq_worker.broker.streams import entry_order
from encoderq_worker.frontend.cancel_set import Cancel, CancelSet, cancels_in, digest
from encoderq_worker.frontend.in_flight import InFlightRequests
from encoderq_worker.frontend.request import Request

_BLOCK_MS = 1000
_AT_ONCE = 1500
_START = [b"0-0", []]


class CancelFollower:
    def __init__(
        self,
        broker: Broker,
        in_flight: InFlightRequests,
        models: Collection[str],
        cancel: Callable[[list[Request]], None],
    ) -> None:
        self._broker = broker
        self._connection = DedicatedConnection(broker.redis)
        self._in_flight = in_flight
        self._cancel = cancel
        self._cancel_delayed = broker.script("cancel_delayed")
        self._models = models
        # The last entry that was heard, and the connection on which Redis still had it.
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
        while not self._broker.closed.is_set():
            self._broker.retry_forever(self._follow)

    def replay_soon(self) -> None:
        """Have all cancels read anew, so that those which Redis no longer has are forgotten."""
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
        self._connection.open()
        if self._opening != self._connection.openings:
            # After a restart or a failover, new cancels can get ids below those that we have heard.
            entry_id = self._last[0]
            if self._connection.execute("XRANGE", keys.CANCELS, entry_id, entry_id) != [self._last]:
                seconds, micros = map(int, self._connection.execute("TIME"))
                self._in_flight.rewind_cancels(seconds * 1000 + micros // 1000)
                self._last = _START
            self._opening = self._connection.openings
            self._announce(is_at_end=False)
        if self._wants_replay:
            self._replay()
        entries = self._read(self._last, "BLOCK", _BLOCK_MS)
        if self._opening != self._connection.openings:
            return
        cancels = _cancels(entries)
        if cancels and (covered := self._in_flight.record(cancels)):
            self._cancel(covered)
        self._last = entries[-1] if entries else self._last
        self._announce(is_at_end=len(entries) < _AT_ONCE)
        self._broker.retry_forever(lambda: self._tell_celery(cancels))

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
        if self._opening != self._connection.openings:
            return
        self._last, self._wants_replay = last, False
        if covered := self._in_flight.replace_cancels(fresh):
            self._cancel(covered)
        self._announce(is_at_end=False)
        self.has_replayed.set()

    def _read(self, after: list[Any], *blocking: str | int) -> list[Any]:
        read = self._connection.execute(
            "XREAD", "COUNT", _AT_ONCE, *blocking, "STREAMS", keys.CANCELS, after[0]
        )
        return list(read[0][1]) if read else []

    def _announce(self, *, is_at_end: bool) -> None:
        if not self._wants_replay:
            with self._moved:
                self._position = self._connection.server, self._last[0].decode()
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
            celery_keys = [
                key
                for model in list(self._models)
                for lane in keys.LANES
                for key in (keys.envelopes(model, lane), *keys.celery_lists(model, lane))
            ]
            self._connection.run(self._cancel_delayed, celery_keys, [msgpack.packb([ids, shared])])


def _cancels(entries: list[Any]) -> list[Cancel]:
    return [
        cancel
        for entry_id, flat in entries
        for cancel in cancels_in(entry_id, zip(flat[::2], flat[1::2], strict=True))
    ]
