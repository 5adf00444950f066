"""The requests that a front end has claimed and not yet committed, and the limits on claiming."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from encoderq_worker.broker.streams import Origin, PrefetchBudget
from encoderq_worker.core.errors import cancelled
from encoderq_worker.frontend.cancel_set import Cancel, CancelSet
from encoderq_worker.frontend.request import Request


class InFlightRequests:
    """The claimed requests and the known cancels, under one lock, so that no cancel is missed."""

    def __init__(self) -> None:
        self._requests: dict[Origin, Request] = {}
        self._cancels = CancelSet()
        self._changed = threading.Condition()

    def add(self, requests: Sequence[Request]) -> tuple[list[Request], list[Request]]:
        """Hold new requests. Give those to run, and those that have ended already."""
        to_run: list[Request] = []
        ended: list[Request] = []
        with self._changed:
            covered = self._cancels.covered(requests)
            for request in requests:
                if self._requests.setdefault(request.origin, request) is not request:
                    continue
                if request in covered and request.failure is None:
                    request.end(cancelled())
                (ended if request.has_ended else to_run).append(request)
        return to_run, ended

    def remove(self, requests: Iterable[Request]) -> None:
        with self._changed:
            for request in requests:
                del self._requests[request.origin]
            if not self._requests:
                self._changed.notify_all()

    def record(self, cancels: list[Cancel]) -> list[Request]:
        """Record cancels, and give the requests that must now be terminated."""
        with self._changed:
            self._cancels.add(cancels)
            held: Iterable[Request] = self._requests.values()
            if all(field == "id" for field, _, _ in cancels):
                # A storm of these must not cost a full check of every held request each.
                ids = {value for _, value, _ in cancels}
                held = [request for request in held if request.id in ids]
            return self._to_terminate(held)

    def replace_cancels(self, cancels: CancelSet) -> list[Request]:
        """Replace all cancels, and give the requests that must now be terminated."""
        with self._changed:
            self._cancels = cancels
            return self._to_terminate(self._requests.values())

    def rewind_cancels(self, now_ms: int) -> None:
        with self._changed:
            self._cancels.rewind(now_ms)

    def cancelled(self, requests: Sequence[Request]) -> set[Request]:
        with self._changed:
            return self._cancels.covered(requests)

    def forget_cancels_before(self, at_ms: int) -> int:
        """Drop old cancels, and give how many are left."""
        with self._changed:
            self._cancels.forget_before(at_ms)
            return len(self._cancels)

    def __contains__(self, origin: object) -> bool:
        return origin in self._requests

    def __len__(self) -> int:
        return len(self._requests)

    def snapshot(self) -> list[Request]:
        with self._changed:
            return list(self._requests.values())

    def wait_until_idle(self, timeout_s: float) -> bool:
        """Wait until nothing is held but replies that wait for free memory in Redis."""
        with self._changed:
            held = self._requests.values()
            return self._changed.wait_for(lambda: all(each.is_paused for each in held), timeout_s)

    def _to_terminate(self, held: Iterable[Request]) -> list[Request]:
        return list(self._cancels.covered([each for each in held if not each.has_ended]))


_BATCHES = 16
# For each token.
_TEXT_BYTES, _AUDIO_BYTES = 6, 640
# A huge request counts as this share of the budget, so that small ones still come in beside it.
_ENTRY_SHARE = 8


class PrefetchLimiter:
    """Bounds what one lane holds: enough to keep the device busy. The rest stays in Redis."""

    def __init__(self, max_texts: int, max_tokens: int, is_audio: bool, frontends: int) -> None:
        """Take a batch's limits, and the number of front ends that share the lane's budget."""
        whole_bytes = _BATCHES * max_tokens * (_AUDIO_BYTES if is_audio else _TEXT_BYTES)
        self._most_at_once = math.ceil(max_texts / frontends)
        self._entries = 4 * self._most_at_once
        self._bytes = math.ceil(whole_bytes / frontends)
        self._most_per_entry = whole_bytes // _ENTRY_SHARE
        self._changed = threading.Condition()

    def wait(self, timeout_s: float) -> PrefetchBudget | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._entries > 0 < self._bytes, timeout_s):
                return None
            entries = min(self._entries, self._most_at_once)
            return PrefetchBudget(entries, self._bytes, self._most_per_entry)

    def take(self, requests: Sequence[Request]) -> None:
        self._change(requests, -1)

    def give_back(self, requests: Sequence[Request]) -> None:
        self._change(requests, 1)

    def _change(self, requests: Sequence[Request], sign: int) -> None:
        most = self._most_per_entry
        weight = sum([min(each.size, most) for each in requests])
        with self._changed:
            self._entries += sign * len(requests)
            self._bytes += sign * weight
            self._changed.notify()


class ClaimPause:
    """Pauses a front end's consumers, so that a suspected poison message can run alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._claiming = 0
        self._is_on = False

    @property
    def has_taken_effect(self) -> bool:
        with self._changed:
            return self._is_on and not self._claiming

    def switch(self, is_on: bool) -> None:
        with self._changed:
            self._is_on = is_on
            self._changed.notify_all()

    @contextmanager
    def claiming(self) -> Iterator[None]:
        with self._changed:
            while self._is_on:
                self._changed.wait()
            self._claiming += 1
        try:
            yield
        finally:
            with self._changed:
                self._claiming -= 1
