"""Requests in the order of their deadlines."""

import heapq
import math
from collections.abc import Iterator
from itertools import count

from encoderq_worker.request import Request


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
