"""An encoder's loop: it keeps two micro-batches in flight, and lets live work overtake them."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import structlog

from encoderq_worker.backends.base import PRIORITY_SLOT, SLOTS, Backend, EngineLost, PackedBatch
from encoderq_worker.core.errors import failed_twice, not_finite
from encoderq_worker.core.inbox import Inbox
from encoderq_worker.engine.admission import CapacityScheduler
from encoderq_worker.engine.base import BaseExecutor, Message
from encoderq_worker.engine.micro_batch import LaneActivity, MicroBatchScheduler, RequestSlice
from encoderq_worker.engine.packing import pack, unpack
from encoderq_worker.engine.request import Stage

log = structlog.get_logger()

# An older batch is waited for alone, so that a hung or lost device shows as it does for any batch.
_OVERTAKEN_FOR_S = 0.5


class InFlightBatch(NamedTuple):
    slot: int
    slices: list[RequestSlice]
    batch: PackedBatch
    launched_at: float


class Executor(BaseExecutor[MicroBatchScheduler]):
    """Runs an encoder. Each step collects the oldest batch, and schedules and launches the next."""

    def __init__(
        self,
        backend: Backend,
        capacity: CapacityScheduler,
        clock: Callable[[], float] = time.monotonic,
        activity: LaneActivity | None = None,
        inbox: Inbox[Message] | None = None,
    ) -> None:
        activity = activity or LaneActivity()
        scheduler = MicroBatchScheduler(backend, clock, activity)
        super().__init__(scheduler, capacity, clock, activity, inbox)
        self._backend = backend
        self._batches: deque[InFlightBatch] = deque()
        self._priority: InFlightBatch | None = None
        self._watched: InFlightBatch | None = None
        self._was_overtaken = False

    def _step(self, sleep_s: float) -> None:
        if priority := self._priority:
            # A step of its own, so that its replies do not wait for the next launch.
            self._priority, self._was_overtaken = None, True
            self._forward_sync(priority)
            return
        self._wait(sleep_s)
        self._read_inbox()
        self._admit()
        if slices := self._scheduler.next_priority_batch():
            self._priority = self._forward_async(PRIORITY_SLOT, slices)
        if len(self._batches) < SLOTS and (slices := self._scheduler.next_batch()):
            slot = min(set(range(SLOTS)) - {launched.slot for launched in self._batches})
            if launched := self._forward_async(slot, slices):
                self._batches.append(launched)

    def _wait(self, sleep_s: float) -> None:
        """Wait for a batch or a message, unless another batch can be launched now."""
        batches = self._batches
        if self._was_overtaken:
            self._was_overtaken = False
            if batches and self._is_due(batches[0]):
                self._forward_sync(batches.popleft())
        elif not batches:
            if not self._scheduler.has_work:
                self._sleep(sleep_s)
        elif len(batches) < SLOTS and (self._scheduler.has_work or not self._inbox.is_empty()):
            pass
        elif self._scheduler.may_overtake and not self._is_due(batches[0]):
            if self._watched is not batches[0]:
                self._watched = batches[0]
                self._backend.when_done(batches[0].slot, lambda: self.submit([]))
            self._sleep(sleep_s)
        else:
            self._forward_sync(batches.popleft())

    def _is_due(self, launched: InFlightBatch) -> bool:
        is_old = self._clock() - launched.launched_at >= _OVERTAKEN_FOR_S
        return is_old or self._backend.is_done(launched.slot)

    def _forward_async(self, slot: int, slices: list[RequestSlice]) -> InFlightBatch | None:
        now = self._clock()
        for part in slices:
            part.state.mark_running(now)
        launched = InFlightBatch(slot, slices, pack(slices), now)
        try:
            self._backend.forward_async(launched.slot, launched.batch)
        except Exception as error:  # noqa: BLE001 (the batch may be at fault, and not the worker)
            self._fail(launched, error)
            return None
        return launched

    def _forward_sync(self, launched: InFlightBatch) -> None:
        try:
            output = self._backend.forward_sync(launched.slot)
        except Exception as error:  # noqa: BLE001 (as above)
            self._fail(launched, error)
            return
        sizes = len(launched.slices), len(launched.batch.offsets) - 1, len(launched.batch.ids)
        busy_since = min(each.launched_at for each in (launched, *self._batches))
        self.iterations.record(*sizes, launched.launched_at, self._clock(), busy_since)
        # What came while we waited applies to this batch too.
        self._read_inbox()
        for part, rows, broken in unpack(launched.slices, launched.batch, output):
            if (state := part.state).stage is Stage.ENDED:
                continue
            if broken is not None:
                self.terminate_request_sync(state, not_finite(broken))
            else:
                self._finish_texts(state, part.first, part.end - part.first, rows)

    def _fail(self, launched: InFlightBatch, error: Exception) -> None:
        if isinstance(error, EngineLost):
            raise error
        log.error("the engine failed on a batch", requests=len(launched.slices), exc_info=error)
        for part in launched.slices:
            if part.is_retry:
                self.terminate_request_sync(part.state, failed_twice(error))
            else:
                self._scheduler.retry(part)
