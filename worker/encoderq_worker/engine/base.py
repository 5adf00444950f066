"""What both executors share: they take requests in, end each one once, and keep statistics."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Container
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from encoderq_worker.core.errors import RequestFailure, timed_out
from encoderq_worker.core.inbox import Inbox
from encoderq_worker.engine.admission import CapacityScheduler, Deadlines
from encoderq_worker.engine.micro_batch import LaneActivity
from encoderq_worker.engine.request import (
    EngineOutput,
    EngineRequest,
    Progress,
    RequestState,
    Stage,
)

_REMEMBERED = 32


class Iteration(NamedTuple):
    number: int
    #: A group counts as one.
    requests: int
    texts: int
    tokens: int
    #: From launch to result, which includes any wait behind the other batch in flight.
    latency_ms: float


class Iterations:
    """Counts the batches that have run. The executor's thread writes it, and any may read it."""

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
        """Count a batch. `busy_since` is before `start` if it has overtaken another."""
        self.count += 1
        self.texts += texts
        self.tokens += tokens
        self.busy_s += end - max(busy_since, self.ended_at)
        self.ended_at = end
        self.recent.append(Iteration(self.count, requests, texts, tokens, (end - start) * 1000))


LONGEST_SLEEP_S = 0.5


class Termination(NamedTuple):
    keys: Container[int]
    reason: RequestFailure


Message = list[EngineRequest] | Termination


class Scheduler(Protocol):
    def add(self, state: RequestState) -> None: ...

    def remove(self, state: RequestState) -> None: ...


S = TypeVar("S", bound=Scheduler)


class BaseExecutor(ABC, Generic[S]):
    """The part of an executor that does not depend on what it runs.

    `submit`, `terminate` and `progress` are for any thread, and the rest for the one that steps.
    """

    def __init__(
        self,
        scheduler: S,
        capacity: CapacityScheduler,
        clock: Callable[[], float],
        activity: LaneActivity,
        inbox: Inbox[Message] | None,
    ) -> None:
        self._activity = activity
        self._scheduler = scheduler
        self._capacity = capacity
        self._clock = clock
        self._deadlines = Deadlines()
        self._inbox = inbox or Inbox[Message]()
        self._outputs: list[EngineOutput] = []
        #: Of the requests whose outputs `step` has not given yet, by key.
        self.states: dict[int, RequestState] = {}
        self.iterations = Iterations()
        #: When the last step began. A step that never ends is a hung engine.
        self.stepped_at = clock()

    def submit(self, requests: list[EngineRequest]) -> None:
        self._inbox.put(requests)

    def terminate(self, keys: Container[int], reason: RequestFailure) -> None:
        self._inbox.put(Termination(keys, reason))

    def progress(self) -> Progress:
        return {key: (state.stage, state.started_at) for key, state in self.states.copy().items()}

    def step(self, sleep_s: float = LONGEST_SLEEP_S) -> list[EngineOutput]:
        """Run the loop once, and give what has ended. If idle, it waits up to `sleep_s`."""
        self.stepped_at = self._clock()
        self._step(sleep_s)
        self._note_activity()
        outputs, self._outputs = self._outputs, []
        for output in outputs:
            del self.states[output.key]
        return outputs

    def terminate_request_sync(self, state: RequestState, reason: RequestFailure | None) -> None:
        """End a request. Every request ends here: with no `reason`, as a success.

        No kernel is interrupted: waiting texts are dropped now, and others at their `forward_sync`.
        """
        if state.stage is Stage.ENDED:
            return
        self._capacity.release(state)
        self._scheduler.remove(state)
        if state.request.deadline < math.inf:
            self._deadlines.remove(state)
        parts, state.parts, state.stage = {} if reason else state.parts, {}, Stage.ENDED
        key, submitted_at, now = state.request.key, state.submitted_at, self._clock()
        self._outputs.append(
            EngineOutput(key, reason, state.lengths, parts, submitted_at, state.started_at, now)
        )

    @abstractmethod
    def _step(self, sleep_s: float) -> None: ...

    def _finish_texts(self, state: RequestState, first: int, count: int, part: Any) -> None:
        state.parts[first] = part
        state.finished += count
        if state.finished == len(state.lengths):
            self.terminate_request_sync(state, None)

    def _admit(self) -> None:
        for state in self._capacity.admit():
            state.stage = Stage.ADMITTED
            self._scheduler.add(state)
        self._note_activity()

    def _note_activity(self) -> None:
        busy = self._activity.busy_with_live
        (busy.add if self._capacity.admitted["live"] else busy.discard)(self)

    def _sleep(self, most_s: float) -> None:
        """Wait for a message or a deadline."""
        seconds = min(most_s, self._deadlines.next - self._clock())
        for message in self._inbox.take(max(seconds, 0)):
            self._receive(message)

    def _read_inbox(self) -> None:
        for message in self._inbox.take():
            self._receive(message)
        for state in self._deadlines.pop_due(self._clock()):
            self.terminate_request_sync(state, timed_out())

    def _receive(self, message: Message) -> None:
        if isinstance(message, Termination):
            for key, state in self.states.items():
                if key in message.keys:
                    self.terminate_request_sync(state, message.reason)
            return
        now = self._clock()
        for request in message:
            state = self.states[request.key] = RequestState(request, now)
            self._capacity.add(state)
            if request.deadline < math.inf:
                self._deadlines.add(state)
