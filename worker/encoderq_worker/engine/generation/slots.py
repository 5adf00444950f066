"""Sequences, and the scheduler that decides which of them hold a slot of the KV cache."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from encoderq.keys import LANES, Lane
from encoderq_worker.engine.fair_queue import FairQueue
from encoderq_worker.engine.generation.lookahead import NgramProposer
from encoderq_worker.engine.micro_batch import BULK_SHARE
from encoderq_worker.engine.request import Decoding, Generated, RequestState, Stage


@dataclass(slots=True, eq=False)
class Sequence:
    """One text or audio window of a request, from its encoder pass to its last token."""

    state: RequestState
    index: int
    #: Those after the start token, as they were when it last left a slot.
    tokens: list[int] = field(default_factory=list)
    steps: int = 0
    log_probability: float = 0.0
    first_probability: float = 0.0
    slot: int = -1
    proposer: NgramProposer | None = None
    #: It was in a step that failed.
    is_suspect: bool = False

    @property
    def decoding(self) -> Decoding:
        return self.state.request.decoding

    @property
    def length(self) -> int:
        """Its number of tokens in the encoder."""
        return self.state.lengths[self.index]

    @property
    def generated(self) -> Generated:
        return Generated(self.tokens, self.steps, self.log_probability, self.first_probability)


class SlotScheduler:
    """Gives out KV-cache slots, to tenants and their requests in turn.

    Live work preempts bulk, down to its share.
    """

    def __init__(self, slots: int, max_num_tokens: int, leave: Callable[[Sequence], None]) -> None:
        """Make the slots. `leave` is called with each sequence that is about to lose its own."""
        self._max_num_tokens = max_num_tokens
        self._leave = leave
        self._kept_for_bulk = min(max(int(BULK_SHARE * slots), 1), slots - 1)
        self.free = list(reversed(range(slots)))
        self._waiting = {lane: FairQueue() for lane in LANES}
        # In the order in which they started.
        self._running = {lane: dict[Sequence, None]() for lane in LANES}
        self._by_state: dict[RequestState, set[Sequence]] = {}
        self._paused: deque[Sequence] = deque()
        self._suspects: deque[Sequence] = deque()
        self._ended: list[RequestState] = []
        self._turns = 0

    @property
    def has_work(self) -> bool:
        waiting = self._paused or self._suspects or any(self._waiting.values())
        return bool(self._by_state or waiting)

    @property
    def running(self) -> list[Sequence]:
        return [sequence for lane in LANES for sequence in self._running[lane]]

    @property
    def requests_running(self) -> int:
        return len(self._by_state)

    @property
    def has_suspects(self) -> bool:
        """Whether a sequence from a failed step runs alone, or waits to."""
        return bool(_first_alive(self._suspects)) or self._suspect_runs

    @property
    def _suspect_runs(self) -> bool:
        return len(self._by_state) == 1 and next(iter(*self._by_state.values())).is_suspect

    def running_in(self, lane: Lane) -> Collection[Sequence]:
        return self._running[lane]

    def add(self, state: RequestState) -> None:
        self._waiting[state.lane].add(state)

    def remove(self, state: RequestState) -> None:
        """Note a request for `release_ended`, since its slots may be in a step."""
        self._waiting[state.lane].remove(state)
        if state in self._by_state:
            self._ended.append(state)

    def release_ended(self) -> None:
        while self._ended:
            for sequence in list(self._by_state.get(self._ended.pop(), ())):
                self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        had = len(sequence.tokens)
        self._leave(sequence)
        self._waiting[sequence.state.lane].charge(sequence.state.tenant, len(sequence.tokens) - had)
        self.free.append(sequence.slot)
        del self._running[sequence.state.lane][sequence]
        self._by_state[sequence.state].remove(sequence)
        if not self._by_state[sequence.state]:
            del self._by_state[sequence.state]

    def retry(self, sequence: Sequence) -> None:
        """Have a sequence run again alone, so that a second failure is surely its own."""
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
            return bool(self.free) and (beyond_share < 0 or not self._waiting["live"])
        if self.free:
            has_bulk = self._paused or self._waiting["bulk"]
            return not has_bulk or len(self.free) + beyond_share > 0
        return beyond_share > 0 and next(reversed(bulk)) not in started

    def _next(self, lane: Lane, tokens: int) -> Sequence | None:
        if lane == "bulk" and (paused := _first_alive(self._paused)):
            return self._paused.popleft() if paused.length <= tokens else None
        if not (waiting := self._waiting[lane]):
            return None
        state = next(iter(requests := next(waiting.in_turn())))
        if (length := state.lengths[state.scheduled]) > tokens:
            return None
        waiting.charge(state.tenant, length)
        state.scheduled += 1
        if state.scheduled < len(state.lengths):
            requests.move_to_end(state)
        else:
            waiting.remove(state)
        return Sequence(state, state.scheduled - 1)

    def _seat(self, sequence: Sequence) -> Sequence:
        sequence.slot = self.free.pop()
        self._running[sequence.state.lane][sequence] = None
        self._by_state.setdefault(sequence.state, set()).add(sequence)
        return sequence

    def _pause_newest(self) -> None:
        """Preempt the newest bulk sequence, which has the least of its caches to rebuild."""
        sequence = next(reversed(self._running["bulk"]))
        self.release(sequence)
        self._paused.appendleft(sequence)


def _first_alive(sequences: deque[Sequence]) -> Sequence | None:
    while sequences and sequences[0].state.stage is Stage.ENDED:
        sequences.popleft()
    return sequences[0] if sequences else None
