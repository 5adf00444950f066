"""Which requests are admitted to the engine, and when their deadlines end them."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from encoderq.keys import LANES
from encoderq_worker.engine.fair_queue import Requests
from encoderq_worker.engine.request import RequestState

_SMALL_SHARE = 0.001


@dataclass(slots=True)
class _Tenant:
    waiting: Requests = field(default_factory=Requests)
    admitted: int = 0
    reserved_bytes: int = 0


class CapacityScheduler:
    """Admits requests within each lane's own count and memory, so bulk never keeps live out.

    While a lane is full, a tenant with less than an equal part of it is admitted all the same, up
    to twice the limits. One small request of a tenant always is.
    """

    def __init__(self, max_requests: int, max_output_bytes: int) -> None:
        self._max_requests = max_requests
        self._max_output_bytes = max_output_bytes
        self._tenants = {lane: dict[str, _Tenant]() for lane in LANES}
        # Those of them that have requests waiting, in turn.
        self._waiting = {lane: dict[str, _Tenant]() for lane in LANES}
        self.admitted = {lane: set[RequestState]() for lane in LANES}
        self.reserved_bytes = dict.fromkeys(LANES, 0)

    def add(self, state: RequestState) -> None:
        if (tenant := self._tenants[state.lane].get(state.tenant)) is None:
            tenant = self._tenants[state.lane][state.tenant] = _Tenant()
        tenant.waiting[state] = None
        self._waiting[state.lane][state.tenant] = tenant

    def admit(self) -> list[RequestState]:
        """Admit what fits. Each tenant's order holds, so small requests starve no large one."""
        newly: list[RequestState] = []
        for lane, waiting in self._waiting.items():
            for name, tenant in list(waiting.items()):
                before = len(newly)
                while tenant.waiting and self._fits(state := next(iter(tenant.waiting)), tenant):
                    del tenant.waiting[state]
                    self.admitted[lane].add(state)
                    self._count(state, tenant, 1)
                    newly.append(state)
                if len(newly) > before or not tenant.waiting:
                    del waiting[name]
                    waiting.update({name: tenant} if tenant.waiting else {})
        return newly

    def release(self, state: RequestState) -> None:
        tenant = self._tenants[state.lane][state.tenant]
        if state in (admitted := self.admitted[state.lane]):
            admitted.remove(state)
            self._count(state, tenant, -1)
        else:
            del tenant.waiting[state]
        if not (tenant.admitted or tenant.waiting):
            del self._tenants[state.lane][state.tenant]

    def _fits(self, state: RequestState, tenant: _Tenant) -> bool:
        def is_within(count: int, reserved_bytes: int, share: float) -> bool:
            size = reserved_bytes + state.request.output_bytes
            is_small = size <= share * self._max_output_bytes
            return not count or (count < share * self._max_requests and is_small)

        of_lane = len(self.admitted[state.lane]), self.reserved_bytes[state.lane]
        if is_within(*of_lane, 1):
            return True
        part = 1 / len(self._tenants[state.lane])
        is_small = state.request.output_bytes < _SMALL_SHARE * self._max_output_bytes
        has_room = is_within(*of_lane, 2) or (is_small and not tenant.admitted)
        return has_room and is_within(tenant.admitted, tenant.reserved_bytes, part)

    def _count(self, state: RequestState, tenant: _Tenant, sign: int) -> None:
        size = sign * state.request.output_bytes
        tenant.admitted += sign
        tenant.reserved_bytes += size
        self.reserved_bytes[state.lane] += size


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
