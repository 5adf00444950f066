"""An encoder-decoder's loop. Sequences join and leave at every step."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import structlog
from numpy.typing import NDArray

from encoderq.keys import LANES
from encoderq_worker.backends.base import EngineLost
from encoderq_worker.backends.seq2seq.base import DecoderBackend, DecoderStep, EncoderInput
from encoderq_worker.core.errors import failed_twice, not_finite
from encoderq_worker.core.inbox import Inbox
from encoderq_worker.engine.admission import CapacityScheduler
from encoderq_worker.engine.base import LONGEST_SLEEP_S, BaseExecutor, Message
from encoderq_worker.engine.generation.batch import DecodeBatch
from encoderq_worker.engine.generation.slots import Sequence, SlotScheduler
from encoderq_worker.engine.micro_batch import BULK_SHARE, LaneActivity
from encoderq_worker.engine.request import WANTS_HIDDEN, Stage

log = structlog.get_logger()

# While bulk work waits for another model's live work, this often it looks whether that is over.
_YIELD_S = 0.002


class InFlightStep(NamedTuple):
    started: list[Sequence]
    tokens: int
    launched_at: float
    has_bulk: bool


class GenerationExecutor(BaseExecutor[SlotScheduler]):
    """Runs an encoder-decoder, one decoding step at a time.

    A request that is terminated ends at once. Its slots are freed when no step holds them.
    """

    def __init__(
        self,
        backend: DecoderBackend,
        capacity: CapacityScheduler,
        clock: Callable[[], float] = time.monotonic,
        activity: LaneActivity | None = None,
        inbox: Inbox[Message] | None = None,
    ) -> None:
        self._backend = backend
        self._batch = DecodeBatch(backend)
        scheduler = SlotScheduler(backend.max_batch_size, backend.max_num_tokens, self._batch.leave)
        super().__init__(scheduler, capacity, clock, activity or LaneActivity(), inbox)
        self._in_flight: InFlightStep | None = None
        self._bulk_resumes_at = -math.inf
        self._is_yielding = False
        # Within a step: when it last went on, and how long it has waited for other models.
        self._went_on_at = self._gave_way_s = 0.0
        backend.give_way = self._give_way

    def _step(self, sleep_s: float) -> None:
        if step := self._in_flight:
            self._in_flight = None
            self._forward_sync(step)
        elif not self._scheduler.has_work:
            self._sleep(sleep_s)
        elif self._is_yielding:
            self._sleep(min(sleep_s, _YIELD_S))
        self._read_inbox()
        self._scheduler.release_ended()
        self._admit()
        lanes = [lane for lane in LANES if self._capacity.admitted[lane]]
        self._activity.seen_at.update(dict.fromkeys(lanes, self._clock()))
        live_only = self._is_yielding = self._must_yield()
        started = self._scheduler.start(live_only)
        if started or (self._scheduler.running_in("live") if live_only else self._batch):
            self._forward_async(started, live_only)

    def _must_yield(self) -> bool:
        """Whether bulk work has had its share of time, while any model here has live work."""
        return (
            self._backend.steps_live_alone
            and bool(self._activity.busy_with_live)
            and self._clock() < self._bulk_resumes_at
            and not self._scheduler.has_suspects
        )

    def _give_way(self) -> None:
        """Holds a step of bulk work alone while another model has live work, down to its share."""
        busy, start = self._activity.busy_with_live, self._clock()
        if busy and self not in busy:
            until = start + min((start - self._went_on_at) * (1 / BULK_SHARE - 1), LONGEST_SLEEP_S)
            while busy and self._clock() < until:
                time.sleep(_YIELD_S)
            self._gave_way_s += self._clock() - start
        self._went_on_at = self._clock()

    def _forward_async(self, started: list[Sequence], live_only: bool) -> None:
        now = self._clock()
        sources = [self._begin(sequence, now) for sequence in started]
        rows = self._batch.next_rows(self._scheduler.running_in("live") if live_only else None)
        bulk_rows = 0 if live_only else len(self._scheduler.running_in("bulk"))
        bulk = [each.length for each in started if each.state.lane == "bulk"]
        self._activity.note_bulk_tokens(bulk_rows + sum(bulk))
        try:
            self._backend.forward_async(DecoderStep(sources, rows))
        except Exception as error:  # noqa: BLE001 (the step may be at fault, and not the worker)
            self._fail(error)
        else:
            tokens = len(rows) + sum(each.length for each in started)
            self._in_flight = InFlightStep(started, tokens, now, has_bulk=bulk_rows > 0)

    def _begin(self, sequence: Sequence, now: float) -> EncoderInput:
        sequence.state.mark_running(now)
        request, index = sequence.state.request, sequence.index
        features = request.audio_features[index] if request.audio_features else None
        slot = None if request.wants & WANTS_HIDDEN else sequence.slot
        return EncoderInput(sequence.state.ids_of(index), features, slot)

    def _forward_sync(self, step: InFlightStep) -> None:
        start = self._went_on_at = self._clock()
        self._gave_way_s = 0.0
        try:
            hidden, choices = self._backend.forward_sync()
        except Exception as error:  # noqa: BLE001 (as above)
            self._fail(error)
            return
        if step.has_bulk:
            self._bulk_resumes_at = start + (self._clock() - start - self._gave_way_s) / BULK_SHARE
        sizes = self._scheduler.requests_running, len(step.started), step.tokens
        self.iterations.record(*sizes, step.launched_at, self._clock(), step.launched_at)
        # What came while we waited applies to this step too.
        self._read_inbox()
        for sequence in self._batch.accept(choices):
            self._finish(sequence, None)
        encoded = []
        for sequence in step.started:
            if sequence.state.request.wants & WANTS_HIDDEN:
                encoded.append(sequence)
            else:
                self._batch.join(sequence)
        for sequence, states in zip(encoded, hidden, strict=True):
            self._finish(sequence, states)

    def _finish(self, sequence: Sequence, hidden: NDArray[Any] | None) -> None:
        self._scheduler.release(sequence)
        state, index = sequence.state, sequence.index
        if state.stage is Stage.ENDED:
            return
        if sequence.tokens[-1] < 0 if hidden is None else not np.isfinite(hidden).all():
            self.terminate_request_sync(state, not_finite(state.item_of(index)))
        else:
            part = sequence.generated if hidden is None else hidden
            self._finish_texts(state, index, 1, part)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, EngineLost):
            raise error
        log.error(
            "the engine failed on a step", requests=self._scheduler.requests_running, exc_info=error
        )
        for sequence in self._scheduler.running:
            if sequence.is_suspect:
                self.terminate_request_sync(sequence.state, failed_twice(error))
            else:
                self._scheduler.retry(sequence)
