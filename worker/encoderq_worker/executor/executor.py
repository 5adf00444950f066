"""The executor's loop: it keeps two micro-batches in flight, and ends every request once."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import structlog

from encoderq_worker.backends.base import SLOTS, Backend, EngineLost, PackedBatch
from encoderq_worker.errors import Fault, timed_out
from encoderq_worker.executor.capacity import CapacityScheduler
from encoderq_worker.executor.deadlines import Deadlines
from encoderq_worker.executor.iterations import Iterations
from encoderq_worker.executor.micro_batch import LiveTraffic, MicroBatchScheduler, Piece
from encoderq_worker.executor.packing import pack, unpack
from encoderq_worker.request import Request, Stage

log = structlog.get_logger()

_LONGEST_SLEEP_S = 0.5


class Flight(NamedTuple):
    slot: int
    pieces: list[Piece]
    batch: PackedBatch
    launched_at: float


class Executor:
    """`submit` and `terminate` are for any thread, and the rest for the one that calls `turn`."""

    def __init__(
        self,
        backend: Backend,
        capacity: CapacityScheduler,
        deliver: Callable[[list[Request]], None],
        clock: Callable[[], float] = time.monotonic,
        live: LiveTraffic | None = None,
    ) -> None:
        self._backend = backend
        self._capacity = capacity
        self._deliver = deliver
        self._clock = clock
        self._scheduler = MicroBatchScheduler(backend, clock, live)
        self._deadlines = Deadlines()
        self._inbox: SimpleQueue[tuple[list[Request], Fault | None]] = SimpleQueue()
        self._flights: deque[Flight] = deque()
        self._free_slots = list(range(SLOTS))
        self._ended: list[Request] = []
        self.iterations = Iterations()
        #: When the last turn began. A turn that never ends is a hung engine.
        self.turned_at = clock()

    def submit(self, requests: list[Request]) -> None:
        self._inbox.put((requests, None))

    def terminate(self, requests: list[Request], reason: Fault) -> None:
        self._inbox.put((requests, reason))

    def turn(self, sleep_s: float = _LONGEST_SLEEP_S) -> None:
        """One pass of the loop. With nothing to do, it waits up to `sleep_s` for something."""
        self.turned_at = self._clock()
        has_work = self._scheduler.has_work or not self._inbox.empty()
        if self._flights and not (has_work and self._free_slots):
            self._forward_sync(self._flights.popleft())
        elif not has_work:
            self._sleep(min(sleep_s, self._deadlines.next - self._clock()))
        self._apply_news()
        for request in self._capacity.admit():
            request.stage = Stage.ADMITTED
            self._scheduler.add(request)
        if self._free_slots and (pieces := self._scheduler.next_batch()):
            self._forward_async(pieces)
        if self._ended:
            ended, self._ended = self._ended, []
            self._deliver(ended)

    def terminate_request_sync(self, request: Request, reason: Fault | None) -> None:
        """End a request, with no output unless `reason` is None. No kernel is interrupted.

        Its waiting pieces are dropped now, and a piece in flight at its `forward_sync`.
        """
        if request.stage is Stage.ENDED:
            return
        self._capacity.release(request)
        self._scheduler.remove(request)
        self._deadlines.remove(request)
        request.end(reason)
        request.ended_at = self._clock()
        self._ended.append(request)

    def _sleep(self, seconds: float) -> None:
        with suppress(Empty):
            self._receive(*self._inbox.get(timeout=max(seconds, 0)))

    def _apply_news(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._receive(*self._inbox.get())
        for request in self._deadlines.pop_due(self._clock()):
            self.terminate_request_sync(request, timed_out())

    def _receive(self, requests: list[Request], reason: Fault | None) -> None:
        now = self._clock()
        for request in requests:
            if reason or not request.lengths:
                self.terminate_request_sync(request, reason)
            elif request.stage is Stage.PREPARING:
                request.stage = Stage.WAITING
                request.prepared_at = now
                self._capacity.add(request)
                if request.deadline < math.inf:
                    self._deadlines.add(request)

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
