"""The capacity scheduler: bounds how many requests take turns, and the memory for their outputs."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Iterator
from itertools import count

from encoderq.keys import LANES
from encoderq_worker.engine.request import Request


class CapacityScheduler:
    """Each lane has its own allowance, so that bulk work never keeps a live request out."""

    def __init__(self, max_requests: int, max_output_bytes: int) -> None:
        self._max_requests = max_requests
        self._max_output_bytes = max_output_bytes
        self._waiting = {lane: OrderedDict[Request, None]() for lane in LANES}
        self.admitted = {lane: set[Request]() for lane in LANES}
        self.reserved_bytes = dict.fromkeys(LANES, 0)

    def add(self, request: Request) -> None:
        self._waiting[request.lane][request] = None

    def admit(self) -> list[Request]:
        """Strictly in order, so that small requests cannot starve a large one."""
        newly = []
        for lane, waiting in self._waiting.items():
            admitted = self.admitted[lane]
            while waiting and len(admitted) < self._max_requests:
                request = next(iter(waiting))
                reserved = self.reserved_bytes[lane] + request.output_bytes
                if admitted and reserved > self._max_output_bytes:
                    break
                del waiting[request]
                admitted.add(request)
                self.reserved_bytes[lane] = reserved
                newly.append(request)
        return newly

    def release(self, request: Request) -> None:
        if request in self.admitted[request.lane]:
            self.admitted[request.lane].remove(request)
            self.reserved_bytes[request.lane] -= request.output_bytes
        else:
            self._waiting[request.lane].pop(request, None)


class Deadlines:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Request]] = []
        self._watched: set[Request] = set()
        self._order = count()

    @property
    def next(self) -> float:
        """No deadline is earlier than this."""
        return self._heap[0][0] if self._heap else math.inf

    def add(self, request: Request) -> None:
        self._watched.add(request)
        heapq.heappush(self._heap, (request.deadline, next(self._order), request))

    def remove(self, request: Request) -> None:
        self._watched.discard(request)
        # Else a distant deadline would keep a finished request, and its output, in memory.
        if len(self._heap) > 2 * len(self._watched):
            self._heap = [item for item in self._heap if item[2] in self._watched]
            heapq.heapify(self._heap)

    def pop_due(self, now: float) -> Iterator[Request]:
        while self.next <= now:
            request = heapq.heappop(self._heap)[2]
            if request in self._watched:
                self._watched.remove(request)
                yield request
