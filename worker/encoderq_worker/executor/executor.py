"""An encoder's loop: it keeps two micro-batches in flight."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import structlog

from encoderq_worker.backends.base import SLOTS, Backend, EngineLost, PackedBatch
from encoderq_worker.errors import Fault
from encoderq_worker.executor.base import LONGEST_SLEEP_S, BaseExecutor
from encoderq_worker.executor.capacity import CapacityScheduler
from encoderq_worker.executor.micro_batch import LiveTraffic, MicroBatchScheduler, Piece
from encoderq_worker.executor.packing import pack, unpack
from encoderq_worker.request import Request, Stage

log = structlog.get_logger()


class Flight(NamedTuple):
    slot: int
    pieces: list[Piece]
    batch: PackedBatch
    launched_at: float


class Executor(BaseExecutor[MicroBatchScheduler]):
    def __init__(
        self,
        backend: Backend,
        capacity: CapacityScheduler,
        deliver: Callable[[list[Request]], None],
        clock: Callable[[], float] = time.monotonic,
        live: LiveTraffic | None = None,
    ) -> None:
        super().__init__(MicroBatchScheduler(backend, clock, live), capacity, deliver, clock)
        self._backend = backend
        self._flights: deque[Flight] = deque()
        self._free_slots = list(range(SLOTS))

    def turn(self, sleep_s: float = LONGEST_SLEEP_S) -> None:
        self.turned_at = self._clock()
        has_work = self._scheduler.has_work or not self._inbox.empty()
        if self._flights and not (has_work and self._free_slots):
            self._forward_sync(self._flights.popleft())
        elif not has_work:
            self._sleep(sleep_s)
        self._apply_news()
        self._admit()
        if self._free_slots and (pieces := self._scheduler.next_batch()):
            self._forward_async(pieces)
        self._deliver_ended()

    def _forward_async(self, pieces: list[Piece]) -> None:
        now = self._clock()
        for request, _, _, _ in pieces:
            if request.stage is not Stage.RUNNING:
                request.stage, request.started_at = Stage.RUNNING, now
        flight = Flight(self._free_slots.pop(), pieces, pack(pieces), now)
        try:
            self._backend.forward_async(flight.slot, flight.batch)
        except Exception as error:  # noqa: BLE001 (the batch may be at fault, and not the worker)
            self._fail(flight, error)
        else:
            self._flights.append(flight)

    def _forward_sync(self, flight: Flight) -> None:
        try:
            output = self._backend.forward_sync(flight.slot)
        except Exception as error:  # noqa: BLE001 (as above)
            self._fail(flight, error)
            return
        self._free_slots.append(flight.slot)
        sizes = len(flight.pieces), len(flight.batch.offsets) - 1, len(flight.batch.ids)
        self.iterations.record(*sizes, flight.launched_at, self._clock())
        # What came while we waited applies to this batch too.
        self._apply_news()
        for (request, first, end, _), rows, broken in unpack(flight.pieces, flight.batch, output):
            if request.stage is Stage.ENDED:
                continue
            if broken is not None:
                message = f"the model gave NaN or infinity for item {broken}"
                self.terminate_request_sync(request, Fault("engine_error", message, broken))
                continue
            request.outputs[first] = rows
            request.finished += end - first
            if request.finished == len(request.lengths):
                self.terminate_request_sync(request, None)

    def _fail(self, flight: Flight, error: Exception) -> None:
        if isinstance(error, EngineLost):
            raise error
        log.error("the engine failed on a batch", requests=len(flight.pieces), exc_info=error)
        self._free_slots.append(flight.slot)
        for piece in flight.pieces:
            if piece.is_retry:
                message = f"the engine failed twice on this request ({type(error).__name__})"
                self.terminate_request_sync(piece.request, Fault("engine_error", message))
            else:
                self._scheduler.retry(piece)
