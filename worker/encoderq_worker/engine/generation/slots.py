"""The slot scheduler: which sequences hold a slot of the caches, and which give theirs up."""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection

from encoderq.keys import LANES, Lane
from encoderq_worker.engine.generation.sequence import Sequence
from encoderq_worker.engine.micro_batch import BULK_SHARE
from encoderq_worker.engine.request import Request, Stage


class SlotScheduler:
    """Live work pauses bulk work for its slots, down to bulk's share. Requests take turns."""

    def __init__(self, slots: int, max_num_tokens: int, leave: Callable[[Sequence], None]) -> None:
        """`leave` hears of each sequence that is about to lose its slot."""
        self._max_num_tokens = max_num_tokens
        self._leave = leave
        self._kept_for_bulk = min(max(int(BULK_SHARE * slots), 1), slots - 1)
        self.free = list(reversed(range(slots)))
        self._waiting = {lane: OrderedDict[Request, None]() for lane in LANES}
        # In the order in which they started.
        self._running = {lane: dict[Sequence, None]() for lane in LANES}
        self._by_request: dict[Request, set[Sequence]] = {}
        self._paused: deque[Sequence] = deque()
        self._suspects: deque[Sequence] = deque()
        self._ended: list[Request] = []
        self._turns = 0

    @property
    def has_work(self) -> bool:
        waiting = self._paused or self._suspects or any(self._waiting.values())
        return bool(self._by_request or waiting)

    @property
    def running(self) -> list[Sequence]:
        return [sequence for lane in LANES for sequence in self._running[lane]]

    @property
    def requests_running(self) -> int:
        return len(self._by_request)

    @property
    def has_suspects(self) -> bool:
        """Whether a sequence from a failed step runs alone, or waits to."""
        return bool(_first_alive(self._suspects)) or self._suspect_runs

    @property
    def _suspect_runs(self) -> bool:
        return len(self._by_request) == 1 and next(iter(*self._by_request.values())).is_suspect

    def running_in(self, lane: Lane) -> Collection[Sequence]:
        return self._running[lane]

    def add(self, request: Request) -> None:
        self._waiting[request.lane][request] = None

    def remove(self, request: Request) -> None:
        """Its slots may be in a step, so they are only noted for `release_ended`."""
        self._waiting[request.lane].pop(request, None)
        if request in self._by_request:
            self._ended.append(request)

    def release_ended(self) -> None:
        while self._ended:
            for sequence in list(self._by_request.get(self._ended.pop(), ())):
                self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        self._leave(sequence)
        self.free.append(sequence.slot)
        del self._running[sequence.request.lane][sequence]
        self._by_request[sequence.request].remove(sequence)
        if not self._by_request[sequence.request]:
            del self._by_request[sequence.request]

    def retry(self, sequence: Sequence) -> None:
        """It goes on alone, so that a second failure is surely its own."""
        self.release(sequence)
        sequence.is_suspect = True
        self._suspects.append(sequence)

    def start(self, live_only: bool = False) -> list[Sequence]:
        """Gives slots to as many as the encoder takes in a step. There is no waiting for more."""
        if self._suspect_runs:
            return []
        if _first_alive(self._suspects):
            return [self._seat(self._suspects.popleft())]
        self._turns += not live_only
        started: list[Sequence] = []
        tokens = self._max_num_tokens
        # Bulk work gets its share of the encoder too.
        lanes = LANES if self._turns % round(1 / BULK_SHARE) else LANES[::-1]
        for lane in LANES[:1] if live_only else lanes:
            while self._has_slot(lane, started) and (sequence := self._next(lane, tokens)):
                if not self.free:
                    self._pause_newest()
                started.append(self._seat(sequence))
                tokens -= sequence.length
        return started

    def _has_slot(self, lane: Lane, started: list[Sequence]) -> bool:
        bulk = self._running["bulk"]
        beyond_share = len(bulk) - self._kept_for_bulk
        if lane == "bulk":
            return bool(self.free) and (beyond_share < 0 or not self._could_start("live"))
        if self.free:
            has_bulk = self._paused or self._waiting["bulk"]
            return not has_bulk or len(self.free) + beyond_share > 0
        return beyond_share > 0 and next(reversed(bulk)) not in started

    def _could_start(self, lane: Lane) -> Request | None:
        waiting = self._waiting[lane]
        return next((x for x in waiting if x.params and x.params.may_start(x.scheduled)), None)

    def _next(self, lane: Lane, tokens: int) -> Sequence | None:
        if lane == "bulk" and (paused := _first_alive(self._paused)):
            return self._paused.popleft() if paused.length <= tokens else None
        request = self._could_start(lane)
        if request is None or request.lengths[request.scheduled] > tokens:
            return None
        request.scheduled += 1
        if request.scheduled < len(request.lengths):
            self._waiting[lane].move_to_end(request)
        else:
            del self._waiting[lane][request]
        return Sequence(request, request.scheduled - 1)

    def _seat(self, sequence: Sequence) -> Sequence:
        sequence.slot = self.free.pop()
        self._running[sequence.request.lane][sequence] = None
        self._by_request.setdefault(sequence.request, set()).add(sequence)
        return sequence

    def _pause_newest(self) -> None:
        """It has the least to do again: its caches are lost, and its tokens become its context."""
        sequence = next(reversed(self._running["bulk"]))
        self.release(sequence)
        self._paused.appendleft(sequence)


def _first_alive(sequences: deque[Sequence]) -> Sequence | None:
    while sequences and sequences[0].request.stage is Stage.ENDED:
        sequences.popleft()
    return sequences[0] if sequences else None
