"""Removes what would otherwise grow without end: old cancels, and the consumers of dead workers."""

import structlog

from encoderq import keys, queues
from encoderq_worker.queue.holdings import Holdings
from encoderq_worker.queue.link import Link
from encoderq_worker.queue.streams import entry_order

log = structlog.get_logger()

CANCELS_KEPT_MS = 24 * 3600 * 1000
SWEEP_EVERY_S = 600.0


class Janitor:
    def __init__(self, link: Link, holdings: Holdings, models: list[str]) -> None:
        self._redis = link.redis
        self._holdings = holdings
        self._streams = [s for m in models for lane in keys.LANES for s in keys.streams(m, lane)]
        self._trim = link.script("trim")
        self._consumers = link.script("consumers")

    def sweep(self, silent_s: float = SWEEP_EVERY_S) -> None:
        self._consumers(self._streams, [keys.GROUP, round(silent_s * 1000)])
        now_ms = self._redis.time()[0] * 1000
        if self._oldest_cancel_ms(now_ms) < (before_ms := now_ms - CANCELS_KEPT_MS):
            # Cancels are for every model, also for one whose workers are all down.
            self._trim(queues.lane_keys(queues.queued_models(self._redis)), [before_ms])
            if self._oldest_cancel_ms(now_ms) < before_ms - CANCELS_KEPT_MS:
                log.warning(
                    "cancels pile up behind a request that has been queued for days; find its "
                    "model with encoderq status, and serve it or run encoderq drop"
                )
        self._holdings.forget_cancels_before(min(self._oldest_cancel_ms(now_ms), before_ms))

    def _oldest_cancel_ms(self, if_none: int) -> int:
        oldest = self._redis.xrange(keys.CANCELS, count=1)
        return entry_order(oldest[0][0].decode())[0] if oldest else if_none
