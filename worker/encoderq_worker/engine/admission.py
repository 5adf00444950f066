"""Which requests are admitted to the engine, and when their deadlines end them."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Iterator
from itertools import count, islice

from encoderq.keys import LANES
from encoderq_worker.engine.request import RequestState


class CapacityScheduler:
    """Admits requests within each lane's own count and memory, so bulk never keeps live out."""

    def __init__(self, max_requests: int, max_output_bytes: int) -> None:
        self._max_requests = max_requests
        self._max_output_bytes = max_output_bytes
        self._waiting = {lane: OrderedDict[RequestState, None]() for lane in LANES}
        self.admitted = {lane: set[RequestState]() for lane in LANES}
        self.reserved_bytes = dict.fromkeys(LANES, 0)

    def add(self, state: RequestState) -> None:
        self._waiting[state.lane][state] = None

    def admit(self) -> list[RequestState]:
        """Admit what fits, strictly in order, so that small requests cannot starve a large one."""
        newly: list[RequestState] = []
        for lane, waiting in self._waiting.items():
            if not waiting:
                continue
            admitted = self.admitted[lane]
            first, reserved = len(newly), self.reserved_bytes[lane]
            for state in islice(waiting, self._max_requests - len(admitted)):
                if admitted and reserved + state.request.output_bytes > self._max_output_bytes:
                    break
                reserved += state.request.output_bytes
                admitted.add(state)
                newly.append(state)
            self.reserved_bytes[lane] = reserved
            if len(newly) - first == len(waiting):
                waiting.clear()
            else:
                for state in newly[first:]:
                    del waiting[state]
        return newly

    def release(self, state: RequestState) -> None:
        if state in (admitted := self.admitted[state.lane]):
            admitted.remove(state)
            self.reserved_bytes[state.lane] -= state.request.output_bytes
        else:
            self._waiting[state.lane].pop(state, None)


class Deadlines:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, RequestState]] = []
        self._watched: set[RequestState] = set()
        self._order = count()

    @property
    def next(self) -> float:
        """The earliest deadline, or an earlier moment."""
        return self._heap[0][0] if self._heap else math.inf

    def add(self, state: RequestState) -> None:
        self._watched.add(state)
        heapq.heappush(self._heap, (state.request.deadline, next(self._order), state))

    def remove(self, state: RequestState) -> None:
        self._watched.discard(state)
        # Else a distant deadline would keep a finished request, and its output, in memory.
        if len(self._heap) > 2 * len(self._watched):
            self._heap = [item for item in self._heap if item[2] in self._watched]
            heapq.heapify(self._heap)

    def pop_due(self, now: float) -> Iterator[RequestState]:
        while self.next <= now:
            state = heapq.heappop(self._heap)[2]
            if state in self._watched:
                self._watched.remove(state)
                yield state
