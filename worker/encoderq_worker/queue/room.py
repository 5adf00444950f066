"""Bounds what one lane holds: enough to keep the device busy, and the rest stays in Redis."""

import threading
from collections.abc import Sequence

from encoderq_worker.queue.streams import Allowance
from encoderq_worker.request import Request

_BATCHES = 16
# For each token.
_TEXT_BYTES, _AUDIO_BYTES = 6, 640
# A huge request counts as this share of the room, so that small ones still come in beside it.
_HEAVIEST_SHARE = 8


class Room:
    def __init__(self, max_batch_size: int, max_num_tokens: int, is_audio: bool = False) -> None:
        self._entries = 4 * max_batch_size
        self._bytes = _BATCHES * max_num_tokens * (_AUDIO_BYTES if is_audio else _TEXT_BYTES)
        self._heaviest = self._bytes // _HEAVIEST_SHARE
        self._most_at_once = max_batch_size
        self._changed = threading.Condition()

    def wait(self, timeout_s: float) -> Allowance | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._entries > 0 < self._bytes, timeout_s):
                return None
            return Allowance(min(self._entries, self._most_at_once), self._bytes, self._heaviest)

    def take(self, requests: Sequence[Request]) -> None:
        self._change(requests, -1)

    def give_back(self, requests: Sequence[Request]) -> None:
        self._change(requests, 1)

    def _change(self, requests: Sequence[Request], sign: int) -> None:
        weight = sum(min(request.size, self._heaviest) for request in requests)
        with self._changed:
            self._entries += sign * len(requests)
            self._bytes += sign * weight
            self._changed.notify()
