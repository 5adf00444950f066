"""An encoder's loop: it keeps two micro-batches in flight, and lets live work overtake them."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import structlog

from encoderq_worker.backends.base import PRIORITY_SLOT, SLOTS, Backend, EngineLost, PackedBatch
from encoderq_worker.core.errors import failed_twice, not_finite
from encoderq_worker.engine.admission import CapacityScheduler
from encoderq_worker.engine.base import LONGEST_SLEEP_S, BaseExecutor
from encoderq_worker.engine.micro_batch import MicroBatchScheduler, RequestSlice, Traffic
from encoderq_worker.engine.packing import pack, unpack
from encoderq_worker.engine.request import Request, Stage

log = structlog.get_logger()

# An older batch is waited for alone, so that a hung or lost device shows as it does for any batch.
_OVERTAKEN_FOR_S = 0.5


class InFlightBatch(NamedTuple):
    slot: int
    slices: list[RequestSlice]
    batch: PackedBatch
    launched_at: float


class Executor(BaseExecutor[MicroBatchScheduler]):
    def __init__(
        self,
        backend: Backend,
        capacity: CapacityScheduler,
        deliver: Callable[[list[Request]], None],
        clock: Callable[[], float] = time.monotonic,
        traffic: Traffic | None = None,
    ) -> None:
        traffic = traffic or Traffic()
        scheduler = MicroBatchScheduler(backend, clock, traffic)
        super().__init__(scheduler, capacity, deliver, clock, traffic)
        self._backend = backend
        self._flights: deque[InFlightBatch] = deque()
        self._priority: InFlightBatch | None = None
        self._watched: InFlightBatch | None = None

    def step(self, sleep_s: float = LONGEST_SLEEP_S) -> None:
        self.stepped_at = self._clock()
        self._wait(sleep_s)
        self._read_inbox()
        self._admit()
        if slices := self._scheduler.next_priority_batch():
            self._priority = self._forward_async(PRIORITY_SLOT, slices)
        if len(self._flights) < SLOTS and (slices := self._scheduler.next_batch()):
            slot = min(set(range(SLOTS)) - {flight.slot for flight in self._flights})
            if flight := self._forward_async(slot, slices):
                self._flights.append(flight)
        self._deliver_ended()

    def _wait(self, sleep_s: float) -> None:
        """For a batch or a message, unless another batch can be launched now."""
        flights, has_work = self._flights, self._scheduler.has_work or not self._inbox.empty()
        if priority := self._priority:
            self._priority = None
            self._forward_sync(priority)
            self._deliver_ended()
            if flights and self._is_due(flights[0]):
                self._forward_sync(flights.popleft())
        elif has_work and len(flights) < SLOTS:
            pass
        elif not flights:
            self._sleep(sleep_s)
        elif self._scheduler.may_overtake and not self._is_due(flights[0]):
            if self._watched is not flights[0]:
                self._watched = flights[0]
                self._backend.when_done(flights[0].slot, self._wake)
            self._sleep(sleep_s)
        else:
            self._forward_sync(flights.popleft())

    def _is_due(self, flight: InFlightBatch) -> bool:
        is_old = self._clock() - flight.launched_at >= _OVERTAKEN_FOR_S
        return is_old or self._backend.is_done(flight.slot)

    def _forward_async(self, slot: int, slices: list[RequestSlice]) -> InFlightBatch | None:
        now = self._clock()
        for request, _, _, _ in slices:
            if request.stage is not Stage.RUNNING:
                request.stage, request.started_at = Stage.RUNNING, now
        flight = InFlightBatch(slot, slices, pack(slices), now)
        try:
            self._backend.forward_async(flight.slot, flight.batch)
        except Exception as error:  # noqa: BLE001 (the batch may be at fault, and not the worker)
            self._fail(flight, error)
            return None
        return flight

    def _forward_sync(self, flight: InFlightBatch) -> None:
        try:
            output = self._backend.forward_sync(flight.slot)
        except Exception as error:  # noqa: BLE001 (as above)
            self._fail(flight, error)
            return
        sizes = len(flight.slices), len(flight.batch.offsets) - 1, len(flight.batch.ids)
        busy_since = min(each.launched_at for each in (flight, *self._flights))
        self.iterations.record(*sizes, flight.launched_at, self._clock(), busy_since)
        # What came while we waited applies to this batch too.
        self._read_inbox()
        for (request, first, end, _), rows, broken in unpack(flight.slices, flight.batch, output):
            if request.stage is Stage.ENDED:
                continue
            if broken is not None:
                self.terminate_request_sync(request, not_finite(broken))
                continue
            request.outputs[first] = rows
            request.finished += end - first
            if request.finished == len(request.lengths):
                self.terminate_request_sync(request, None)

    def _fail(self, flight: InFlightBatch, error: Exception) -> None:
        if isinstance(error, EngineLost):
            raise error
        log.error("the engine failed on a batch", requests=len(flight.slices), exc_info=error)
        for part in flight.slices:
            if part.is_retry:
                self.terminate_request_sync(part.request, failed_twice(error))
            else:
                self._scheduler.retry(part)
