"""The micro-batch scheduler: which texts of the admitted requests run next."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable

from msgspec import Struct

from encoderq.keys import LANES, Lane
from encoderq_worker.backends.base import Backend
from encoderq_worker.engine.fair_queue import FairQueue, Requests
from encoderq_worker.engine.prefix import shared_prefix
from encoderq_worker.engine.request import RequestState, Stage

# Bulk work gets at least this share of the tokens, however much live work there is.
BULK_SHARE = 0.1
# More of a lane's work is expected for this long after some has been seen.
MEMORY_S = 1.0
# A batch that would fill less of its bucket than this stops at the edge of the one below.
_LEAST_FILL = 0.75
# So many requests are tried for the space that the first one's next text is too long for.
_TRIES_TO_FILL = 8
# Live work that would fill so many of the largest batches gets them.
_BACKLOG_BATCHES = 4
# A shared prefix is computed once, but attention reads it for each text, and on the CPU copies it.
# So a slice's texts have at most this many prefix tokens for each token of the budget.
_PREFIX_READS = 8


class RequestSlice(Struct, frozen=True, gc=False):
    """Texts `first` to `end` of a request."""

    state: RequestState
    first: int
    end: int
    is_retry: bool = False


class LaneActivity:
    """Which lanes are busy on a device. Its models share this, as each waits behind others."""

    def __init__(self) -> None:
        #: When each lane last had work for an ordinary batch.
        self.seen_at = dict.fromkeys(LANES, -math.inf)
        #: When a priority batch last started.
        self.overtaken_at = -math.inf
        #: Bulk work's share of the priority batches, in tokens that it has not had yet.
        self.owed_for_overtaking = 0.0
        #: The executors that hold live requests.
        self.busy_with_live: set[object] = set()

    def note_bulk_tokens(self, tokens: int) -> None:
        self.owed_for_overtaking = max(self.owed_for_overtaking - tokens, 0)


class MicroBatchScheduler:
    """Fills batches with admitted texts, live before bulk, and from each tenant in turn.

    A text that is longer than a batch runs alone.
    """

    def __init__(
        self, limits: Backend, clock: Callable[[], float], activity: LaneActivity | None = None
    ) -> None:
        self._max_batch_size = limits.max_batch_size
        self._max_num_tokens = limits.max_num_tokens
        self._capped_num_tokens = limits.capped_num_tokens
        self._overtaken_num_tokens = limits.overtaken_num_tokens
        self._priority_num_tokens = min(limits.priority_num_tokens, limits.capped_num_tokens)
        self._buckets = limits.buckets
        self._shares_prefixes = limits.shares_prefixes
        self._waiting_tokens = dict.fromkeys(LANES, 0)
        self._clock = clock
        self._queues = {lane: FairQueue() for lane in LANES}
        self._retries: deque[RequestSlice] = deque()
        self._activity = activity or LaneActivity()
        self._owed_to_bulk = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._retries or any(self._queues.values()))

    @property
    def may_overtake(self) -> bool:
        """Whether a little live work, if it came now, would get a priority batch."""
        return (
            self._priority_num_tokens > 0
            and self._expects("bulk")
            and self._activity.owed_for_overtaking < self._capped_num_tokens
        )

    def add(self, state: RequestState) -> None:
        if self._shares_prefixes and (tokens := shared_prefix(state.request)):
            state.share_prefix(tokens)
        self._queues[state.lane].add(state)
        self._waiting_tokens[state.lane] += _tokens_left(state)

    def remove(self, state: RequestState) -> None:
        if self._queues[state.lane].remove(state):
            self._waiting_tokens[state.lane] -= _tokens_left(state)

    def retry(self, part: RequestSlice) -> None:
        """Queue a slice to run alone, so that a second failure is surely its own."""
        self._retries.append(RequestSlice(part.state, part.first, part.end, is_retry=True))

    def next_priority_batch(self) -> list[RequestSlice]:
        """Take all the live work, if it is little and bulk work is in its way."""
        if 0 < self._waiting_tokens["live"] <= self._priority_num_tokens and self.may_overtake:
            self._activity.owed_for_overtaking += BULK_SHARE * self._waiting_tokens["live"]
            self._activity.overtaken_at = self._clock()
            return self._fill(["live"], self._priority_num_tokens)
        return []

    def next_batch(self) -> list[RequestSlice]:
        """Take as much as fits of what is here now, without waiting for more."""
        while self._retries:
            if (part := self._retries.popleft()).state.stage is not Stage.ENDED:
                return [part]

        self._activity.seen_at.update((lane, self._clock()) for lane in LANES if self._queues[lane])
        budget = self._trim_to_bucket(self._token_budget())
        return self._fill(LANES if self._owed_to_bulk < budget else reversed(LANES), budget)

    def _token_budget(self) -> int:
        # Behind such a backlog, a live request would gain little from short batches.
        if self._waiting_tokens["live"] >= _BACKLOG_BATCHES * self._max_num_tokens:
            return self._max_num_tokens
        if self._expects("live"):
            return self._capped_num_tokens
        if self._clock() - self._activity.overtaken_at < MEMORY_S:
            return self._overtaken_num_tokens
        return self._max_num_tokens

    def _expects(self, lane: Lane) -> bool:
        return self._clock() - self._activity.seen_at[lane] < MEMORY_S

    def _fill(self, lanes: Iterable[Lane], budget: int) -> list[RequestSlice]:
        batch: list[RequestSlice] = []
        taken = dict.fromkeys(LANES, 0)
        texts = self._max_batch_size
        for lane in lanes:
            taken[lane], texts = self._take(lane, batch, budget - sum(taken.values()), texts)
            self._waiting_tokens[lane] -= taken[lane]
        owed = self._owed_to_bulk + BULK_SHARE * sum(taken.values()) - taken["bulk"]
        self._owed_to_bulk = max(owed, 0) if self._queues["bulk"] else 0
        self._activity.note_bulk_tokens(taken["bulk"])
        return batch

    def _trim_to_bucket(self, budget: int) -> int:
        """Trim the token budget to the bucket below, if that saves much padding."""
        waiting = sum(self._waiting_tokens.values())
        above = bisect_right(self._buckets, waiting)
        if 0 < above < len(self._buckets):
            edge, padded = self._buckets[above - 1], self._buckets[above]
            # A short pass is mostly launches, so two of them would cost more than the padding.
            if edge >= self._max_num_tokens // 8 and waiting < _LEAST_FILL * padded:
                return min(budget, edge)
        return budget

    def _take(
        self, lane: Lane, batch: list[RequestSlice], tokens: int, texts: int
    ) -> tuple[int, int]:
        """Adds to `batch` within both limits. Gives the tokens taken, and the texts left free."""
        queue, free, tries = self._queues[lane], tokens, _TRIES_TO_FILL
        for requests in queue.in_turn():
            tenant, first = next(iter(requests)).tenant, len(batch)
            taken, texts = self._take_of_tenant(requests, batch, free, texts)
            queue.charge(tenant, taken)
            free, tries = free - taken, tries - bool(not taken)
            for part in batch[first:]:
                if part.end == len(part.state.lengths):
                    queue.remove(part.state)
            if not tries or free <= 0 or not texts:
                break
        return tokens - free, texts

    def _take_of_tenant(
        self, requests: Requests, batch: list[RequestSlice], tokens: int, texts: int
    ) -> tuple[int, int]:
        free, long_ones, tries = tokens, [], _TRIES_TO_FILL
        for state in requests:
            offsets, first = state.offsets, state.scheduled
            end, last_token = len(state.lengths), offsets[first] + free - state.prefix
            most = min(texts, _PREFIX_READS * free // state.prefix) if state.prefix else texts
            if offsets[end] > last_token or end - first > most:
                end = min(bisect_right(offsets, last_token) - 1, first + most)
            if end <= first and not batch:
                end = first + 1
            if end > first:
                batch.append(RequestSlice(state, first, end))
                state.scheduled = end
                free -= state.prefix + offsets[end] - offsets[first]
                texts -= end - first
                if end == len(state.lengths):
                    continue
                # Its next slice will compute the prefix again.
                self._waiting_tokens[state.lane] += state.prefix
                if self._needs_whole_batches(state):
                    long_ones.append(state)
            tries -= 1
            if not tries or free <= 0 or not texts:
                break
        for state in long_ones:
            # Those behind it get a turn first.
            requests.move_to_end(state)
        return tokens - free, texts

    def _needs_whole_batches(self, state: RequestState) -> bool:
        texts_left = len(state.lengths) - state.scheduled
        return _tokens_left(state) > self._capped_num_tokens or texts_left > self._max_batch_size


def _tokens_left(state: RequestState) -> int:
    return state.prefix + state.offsets[-1] - state.offsets[state.scheduled]
