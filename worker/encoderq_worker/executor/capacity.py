"""The capacity scheduler: bounds how many requests take turns, and the memory for their outputs."""

from collections import OrderedDict

from encoderq.keys import LANES
from encoderq_worker.request import Request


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
