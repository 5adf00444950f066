"""The cancels that a worker has heard, in 16 bytes each."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.frontend.request import Request
from encoderq_worker.tasks.fields import MAX_LABEL_CHARS

#: A cancel's field (`id`, `job` or `stamp`) and value.
Label = tuple[str, str]
#: A label, and the cancel's time in ms.
Cancel = tuple[str, str, int]

_FIELDS = {b"id": "id", b"job": "job", b"stamp": "stamp", b"withdrawn": "id"}
_MOST_RECENT = 32_768


def cancels_in(entry_id: bytes, fields: Iterable[tuple[bytes, bytes]]) -> list[Cancel]:
    """The cancels in one entry of the cancel stream.

    A withdrawn request's entry is gone, so nobody can claim it later. Its cancel gets the oldest
    time there is, and so is forgotten at the next sweep.
    """
    at_ms = int(entry_id.partition(b"-")[0])
    return [
        (_FIELDS[field], value.decode(errors="replace"), 1 if field == b"withdrawn" else at_ms)
        for field, value in fields
        if field in _FIELDS and 0 < len(value) <= 4 * MAX_LABEL_CHARS
    ]


def shared_labels(request: Request) -> Sequence[Label]:
    """A request's labels that others may have too: its job and its stamps."""
    return request.labels if request.job is None else (*request.labels, ("job", request.job))


def digest(label: Label) -> str:
    """Stands for a label in Redis's index of delayed tasks."""
    return hashlib.blake2b(":".join(label).encode(), digest_size=8).hexdigest()


class CancelSet:
    """Maps each cancelled id, job or stamp to the time of its latest cancel.

    Only a label's 64-bit hash is kept, which Python seeds anew in each process. With a million
    cancels, one request in 10^13 is taken for a cancelled one.
    """

    def __init__(self) -> None:
        self._recent: dict[int, int] = {}
        # The others, sorted by hash.
        self._hashes = np.empty(0, np.int64)
        self._times = np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self._recent) + len(self._hashes)

    def add(self, cancels: Iterable[Cancel]) -> None:
        """Add cancels, oldest first."""
        self._recent.update((hash((field, value)), at_ms) for field, value, at_ms in cancels)
        if len(self._recent) >= _MOST_RECENT:
            self._merge()

    def latest(self, labels: Sequence[Label]) -> list[int]:
        """The time of each one's latest cancel, or -1."""
        hashes = list(map(hash, labels))
        older: Mapping[int, int] = {}
        if len(self._hashes):
            wanted = np.array(hashes, np.int64)
            places = self._places(wanted)
            places = places[self._hashes[places] == wanted]
            older = dict(
                zip(self._hashes[places].tolist(), self._times[places].tolist(), strict=True)
            )
        return [self._recent.get(each) or older.get(each, -1) for each in hashes]

    def covered(self, requests: Sequence[Request]) -> set[Request]:
        if not self:
            return set()
        asked = [(request, ("id", request.id)) for request in requests]
        asked += [(request, label) for request in requests for label in shared_labels(request)]
        return {
            request
            for (request, (field, _)), at_ms in zip(
                asked, self.latest([label for _, label in asked]), strict=True
            )
            if at_ms >= (request.enqueued_ms if field == "job" else 0)
        }

    def forget_before(self, at_ms: int) -> None:
        self._recent = {key: time for key, time in self._recent.items() if time >= at_ms}
        if not (is_kept := self._times >= at_ms).all():
            self._hashes = self._hashes[is_kept]
            self._times = self._times[is_kept]

    def rewind(self, now_ms: int) -> None:
        """Allow for a clock that has gone back, so that no old job's cancel covers new requests.

        Such cancels become the oldest there can be, so those of ids and stamps hold until a sweep.
        """
        self._recent = {key: time if time <= now_ms else 1 for key, time in self._recent.items()}
        self._times[self._times > now_ms] = 1

    def _places(self, hashes: NDArray[np.int64]) -> NDArray[np.intp]:
        return self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)

    def _merge(self) -> None:
        hashes = np.fromiter(self._recent, np.int64)
        times = np.fromiter(self._recent.values(), np.int64)
        order = hashes.argsort()
        hashes, times = hashes[order], times[order]
        if len(self._hashes):
            places = self._places(hashes)
            is_known = self._hashes[places] == hashes
            self._times[places[is_known]] = times[is_known]
            hashes, times = hashes[~is_known], times[~is_known]
        places = self._hashes.searchsorted(hashes)
        self._hashes = np.insert(self._hashes, places, hashes)
        self._times = np.insert(self._times, places, times)
        self._recent = {}
