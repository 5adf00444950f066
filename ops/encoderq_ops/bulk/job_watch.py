"""Notices a job's cancel, which its requests would not if none was open when it came."""

import time
from contextlib import suppress
from typing import Any

from encoderq import Cancelled, keys
from encoderq.retries import OUTAGES

_EVERY_S = 0.25
_AT_ONCE = 10_000


class JobWatch:
    def __init__(self, redis: Any, job: str) -> None:
        self._redis = redis
        self._job = job.encode()
        newest = redis.xrevrange(keys.CANCELS, count=1)
        self._last = newest[0][0] if newest else b"0-0"
        self._looked_at = 0.0

    def check(self) -> None:
        """Raises `Cancelled`."""
        if time.monotonic() - self._looked_at < _EVERY_S:
            return
        with suppress(*OUTAGES):
            while read := self._redis.xread({keys.CANCELS: self._last}, _AT_ONCE):
                if any(fields.get(b"job") == self._job for _, fields in read[0][1]):
                    raise Cancelled("the job was cancelled")
                self._last = read[0][1][-1][0]
        self._looked_at = time.monotonic()
