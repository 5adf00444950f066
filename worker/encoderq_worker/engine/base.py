"""Statistics of micro-batches, as TensorRT-LLM keeps them for its iterations."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, NamedTuple, Protocol, TypeVar

from encoderq_worker.core.errors import RequestFailure, timed_out
from encoderq_worker.engine.admission import CapacityScheduler, Deadlines
from encoderq_worker.engine.micro_batch import Traffic
from encoderq_worker.engine.request import Request, Stage

_REMEMBERED = 32


class Iteration(NamedTuple):
    number: int
    requests: int
    texts: int
    tokens: int
    #: From launch to result, which includes any wait behind the other batch in flight.
    latency_ms: float


class Iterations:
    """Written by the executor's thread, and read by any."""

    def __init__(self) -> None:
        self.count = 0
        self.texts = 0
        self.tokens = 0
        #: With a batch in flight.
        self.busy_s = 0.0
        self.recent: deque[Iteration] = deque(maxlen=_REMEMBERED)
        self.ended_at = 0.0

    def record(
        self, requests: int, texts: int, tokens: int, start: float, end: float, busy_since: float
    ) -> None:
        """`busy_since` is before `start` if this batch has overtaken another."""
        self.count += 1
        self.texts += texts
        self.tokens += tokens
        self.busy_s += end - max(busy_since, self.ended_at)
        self.ended_at = end
        self.recent.append(Iteration(self.count, requests, texts, tokens, (end - start) * 1000))


LONGEST_SLEEP_S = 0.5


class Scheduler(Protocol):
    def add(self, request: Request) -> None: ...

    def remove(self, request: Request) -> None: ...


S = TypeVar("S", bound=Scheduler)


class BaseExecutor(ABC, Generic[S]):
    """`submit` and `terminate` are for any thread, and the rest for the one that calls `step`."""

    def __init__(
        self,
        scheduler: S,
        capacity: CapacityScheduler,
        deliver: Callable[[list[Request]], None],
        clock: Callable[[], float],
        traffic: Traffic,
    ) -> None:
        self._traffic = traffic
        self._scheduler = scheduler
        self._capacity = capacity
        self._deliver = deliver
        self._clock = clock
        self._deadlines = Deadlines()
        self._inbox: SimpleQueue[tuple[list[Request], RequestFailure | None]] = SimpleQueue()
        self._ended: list[Request] = []
        self.iterations = Iterations()
        #: When the last step began. A step that never ends is a hung engine.
        self.stepped_at = clock()

    def submit(self, requests: list[Request]) -> None:
        self._inbox.put((requests, None))

    def terminate(self, requests: list[Request], reason: RequestFailure) -> None:
        self._inbox.put((requests, reason))

    @abstractmethod
    def step(self, sleep_s: float = LONGEST_SLEEP_S) -> None:
        """One pass of the loop. With nothing to do, it waits up to `sleep_s` for something."""

    def terminate_request_sync(self, request: Request, reason: RequestFailure | None) -> None:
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

    def _admit(self) -> None:
        for request in self._capacity.admit():
            request.stage = Stage.ADMITTED
            self._scheduler.add(request)
        self._tell_traffic()

    def _tell_traffic(self) -> None:
        busy = self._traffic.busy_with_live
        (busy.add if self._capacity.admitted["live"] else busy.discard)(self)

    def _deliver_ended(self) -> None:
        self._tell_traffic()
        if self._ended:
            ended, self._ended = self._ended, []
            self._deliver(ended)

    def _wake(self) -> None:
        """For any thread."""
        self.submit([])

    def _sleep(self, most_s: float) -> None:
        """Until there is a message, or a deadline."""
        seconds = min(most_s, self._deadlines.next - self._clock())
        with suppress(Empty):
            self._receive(*self._inbox.get(timeout=max(seconds, 0)))

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._receive(*self._inbox.get())
        for request in self._deadlines.pop_due(self._clock()):
            self.terminate_request_sync(request, timed_out())

    def _receive(self, requests: list[Request], reason: RequestFailure | None) -> None:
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
