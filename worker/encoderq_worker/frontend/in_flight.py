"""The requests that a front end has claimed and not yet committed."""

import threading
from collections.abc import Iterable, Sequence

from encoderq_worker.broker.streams import Origin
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
