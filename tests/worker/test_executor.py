"""The executor and its schedulers, on a clock and an engine that the tests control."""

import math
from collections import Counter
from itertools import count, cycle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from encoderq_worker.backends.base import PRIORITY_SLOT, SLOTS, BatchOutput, EngineLost
from encoderq_worker.core.errors import cancelled
from encoderq_worker.core.types import DEFAULT_SHARE, Share
from encoderq_worker.engine.admission import CapacityScheduler
from encoderq_worker.engine.core import EngineInfo
from encoderq_worker.engine.executor import Executor
from encoderq_worker.engine.micro_batch import BULK_SHARE, LaneActivity
from encoderq_worker.engine.request import EngineRequest, Stage
from tests.support.engine import Driver

TEXTS, TOKENS, CAPPED, ADMITTED, OUTPUT_BYTES = 6, 40, 20, 4, 60
PRIORITY = 10


class Bench(Driver):
    """Is both the engine and the caller. Each text is a run of one number, which is its output."""

    max_batch_size, max_num_tokens, capped_num_tokens = TEXTS, TOKENS, CAPPED
    buckets, shares_prefixes = (10, 20, 40), False
    #: With several tenants, admission may go up to twice its limits.
    slack = 1

    def __init__(self, priority=0, activity=None, overtaken=TOKENS, room=1):
        self.priority_num_tokens, self.overtaken_num_tokens = priority, overtaken
        self.now, self.is_slow, self.watched = 0.0, False, []
        self.capacity = CapacityScheduler(room * ADMITTED, room * OUTPUT_BYTES)
        executor = Executor(self, self.capacity, lambda: self.now, activity)
        self.drive(executor, EngineInfo("fp32", TEXTS, TOKENS, CAPPED))
        self.numbers, self.owners, self.texts_of = count(), {}, {}
        self.flying, self.batches, self.faults = {}, [], {}

    def forward_async(self, slot, batch):
        assert slot not in self.flying
        assert len(batch.ids) <= [*[TOKENS] * SLOTS, self.priority_num_tokens][slot]
        numbers = batch.ids[batch.offsets[:-1]].tolist()
        assert 0 < len(numbers) <= TEXTS
        assert all(self.stage(self.owners[number]) is not Stage.ENDED for number in numbers)
        self.flying[slot] = numbers
        self.batches.append([self.owners[number] for number in numbers])

    def is_done(self, slot):
        return slot in self.flying and not self.is_slow

    def when_done(self, slot, callback):
        self.watched.append((slot, callback))

    def forward_sync(self, slot):
        numbers = self.flying.pop(slot)
        rows = [self.faults.get(number, number) for number in numbers]
        for row in rows:
            if isinstance(row, Exception):
                raise row
        return BatchOutput(np.float32(rows)[:, None], None)

    def submit(self, *lengths, **options):
        self.client.submit([prepared := self.prepare(*lengths, **options)])
        return prepared[0]

    def submit_together(self, lengths, allotted=(math.inf,), lane="live"):
        prepared = [
            self.prepare(n, allotted=s, lane=lane) for n, s in zip(lengths, cycle(allotted))
        ]
        self.client.submit(prepared)
        return [request for request, _ in prepared]

    def prepare(self, *lengths, lane="live", allotted=math.inf, share=DEFAULT_SHARE):
        request = self.new_request(lane, allotted)
        numbers = self.texts_of[request] = [next(self.numbers) for _ in lengths]
        self.owners |= dict.fromkeys(numbers, request)
        place, ids = (request.key, lane, request.deadline), np.repeat(numbers, lengths)
        return request, EngineRequest(*place, ids, list(lengths), 4 * len(lengths), share=share)

    def step(self, times=1):
        for _ in range(times):
            if self.executor._priority:
                super().step()  # it only collects that batch
            super().step()
            for lane, admitted in self.capacity.admitted.items():
                assert len(admitted) <= self.slack * ADMITTED
                reserved = self.capacity.reserved_bytes[lane]
                assert reserved <= self.slack * OUTPUT_BYTES or len(admitted) == 1

    def finish(self):
        """Runs to the end, and checks all that must hold then."""
        self.is_slow = False
        self.step(3 * len(self.owners) + 3 * len(self.texts_of))
        assert Counter(self.delivered) == dict.fromkeys(self.texts_of, 1)
        assert not self.flying
        assert not any(self.capacity.admitted.values())
        assert not any(self.capacity.reserved_bytes.values())
        for request, numbers in self.texts_of.items():
            assert request.output.rows(1).ravel().tolist() == ([] if request.failure else numbers)


@pytest.fixture
def bench():
    return Bench()


def queued(bench):
    for _ in range(ADMITTED):
        bench.submit(10, 10)
    victim = bench.submit(5, allotted=1)
    bench.step()
    assert bench.stage(victim) is Stage.WAITING
    return victim


def admitted(bench):
    bench.submit(10, 10)
    victim = bench.submit(5, allotted=1)
    bench.submit(5)
    bench.step()
    assert bench.stage(victim) is Stage.ADMITTED
    return victim


def in_flight(bench):
    before, victim, after = bench.submit(5), bench.submit(5, allotted=1), bench.submit(5)
    bench.step()
    assert bench.batches == [[before, victim, after]]
    return victim


def half_done(bench):
    victim = bench.submit(*[10] * 12, allotted=1)
    bench.submit(5)
    bench.step(4)
    state = bench.executor.states[victim.key]
    assert 0 < state.finished < state.scheduled < 12
    return victim


@pytest.mark.parametrize("reach", [queued, admitted, in_flight, half_done])
@pytest.mark.parametrize("status", ["cancelled", "timed_out"])
def test_a_request_ended_at_any_stage_has_no_output_and_spares_its_mates(bench, reach, status):
    victim = reach(bench)
    launched = len(bench.batches)
    if status == "cancelled":
        bench.client.abort([victim], cancelled())
    else:
        bench.now += 1

    bench.step()
    assert victim in bench.delivered
    bench.finish()
    assert {r: r.status for r in bench.delivered if r.failure} == {victim: status}
    assert not any(victim in batch for batch in bench.batches[launched:])


def test_a_request_that_is_cancelled_while_it_is_tokenised_ends_once_and_never_runs(bench):
    request, made = bench.prepare(3)
    bench.client.abort([request], cancelled())
    bench.client.submit([(request, made)])
    bench.client.abort([request], cancelled())
    bench.step(3)
    assert (bench.delivered, request.status, bench.batches) == ([request], "cancelled", [])


def test_cancelling_a_finished_request_does_nothing(bench):
    request = bench.submit(3)
    bench.finish()
    bench.client.abort([request], cancelled())
    bench.finish()
    assert request.status == "ok"


def test_an_idle_engine_takes_what_is_there_and_two_batches_overlap(bench):
    first = bench.submit(3)
    bench.step()
    second = bench.submit(3)
    bench.step()
    assert bench.batches == [[first], [second]]
    assert len(bench.flying) == 2


def test_live_goes_before_bulk_and_caps_batches_for_a_while(bench):
    bulk = bench.submit(*[10] * 40, lane="bulk")
    bench.step()
    live = bench.submit(10)
    bench.step(2)
    bench.now += 2
    bench.step()
    assert bench.batches == [[bulk] * 4, [live, bulk], [bulk] * 2, [bulk] * 4]


def test_a_backlog_of_live_work_gets_full_batches(bench):
    live = bench.submit(*[10] * 20)
    bench.step(4)
    assert bench.batches == [[live] * 4, [live] * 4, [live] * 2, [live] * 2]


@pytest.fixture
def busy():
    """It has a priority slot, and two batches of bulk work that are still running."""
    bench = Bench(PRIORITY)
    bench.bulk, bench.is_slow = bench.submit(*[10] * 400, lane="bulk"), True
    bench.step(5)
    assert bench.batches == [[bench.bulk] * 4] * 2
    return bench


def test_a_little_live_work_overtakes_bulk_batches_and_leaves_them_full(busy):
    lives = [busy.submit(3), busy.submit(3, 3)]
    busy.step(2)
    assert (busy.delivered, set(busy.flying)) == (lives, {0, 1})
    busy.is_slow = False
    busy.step()
    assert busy.batches[2:] == [[lives[0], lives[1], lives[1]], [busy.bulk] * 4]
    busy.finish()


def test_a_deep_models_bulk_batches_shrink_while_they_are_overtaken():
    bench = Bench(PRIORITY, overtaken=30)
    bulk = bench.submit(*[10] * 400, lane="bulk")
    bench.step()
    live = bench.submit(3)
    bench.step(2)
    assert bench.batches[:3] == [[bulk] * 4, [live], [bulk] * 3]
    bench.now += 2
    bench.step()
    assert bench.batches[-1] == [bulk] * 4


def test_the_end_of_a_batch_that_could_be_overtaken_wakes_the_loop(busy):
    ((slot, wake),) = busy.watched
    assert slot == 0
    wake()
    busy.executor.step(sleep_s=3600)
    assert len(busy.watched) == 1


def test_more_live_work_goes_first_in_an_ordinary_batch(busy):
    live = busy.submit(PRIORITY, 1)
    busy.step(3)
    assert len(busy.batches) == 2
    busy.is_slow = False
    busy.step()
    assert (busy.batches[2], set(busy.flying)) == ([live, live], {0, 1})


def test_no_batch_has_priority_without_bulk_work():
    bench = Bench(PRIORITY)
    bench.submit(3)
    bench.step()
    assert list(bench.flying) == [0]


def test_bulk_keeps_its_share_under_a_stream_of_priority_work(busy):
    for _ in range(300):
        busy.submit(PRIORITY)
        busy.step()
    share = sum(batch.count(busy.bulk) for batch in busy.batches) / sum(map(len, busy.batches))
    assert BULK_SHARE <= share < 0.5


@pytest.fixture
def neighbours():
    """Two models on one device. The second has bulk batches that are still running."""
    activity = LaneActivity()
    ours, theirs = Bench(PRIORITY, activity), Bench(PRIORITY, activity)
    ours.is_slow = theirs.is_slow = True
    theirs.submit(*[10] * 400, lane="bulk")
    theirs.step(3)
    return ours, theirs


def test_another_models_bulk_work_is_overtaken_until_it_is_owed_a_batch(neighbours):
    ours, theirs = neighbours

    def is_priority():
        ours.submit(PRIORITY)
        ours.step()
        return PRIORITY_SLOT in ours.flying

    assert [is_priority() for _ in range(22)] == [True] * 20 + [False] * 2
    theirs.is_slow = False
    theirs.step()
    assert is_priority()


def test_unbroken_priority_work_hides_no_hung_batch(neighbours):
    ours, _ = neighbours
    slow = ours.submit(PRIORITY, PRIORITY)
    ours.step()
    for _ in range(4):
        ours.submit(1)
        ours.step()
        ours.now += 0.2
    assert slow in ours.delivered


def test_a_batch_that_takes_too_long_is_waited_for(busy):
    busy.now += 0.9
    busy.step()
    assert len(busy.batches) == 3


def test_a_priority_batch_that_fails_is_run_again_in_pieces(busy):
    mate, victim = busy.submit(3), busy.submit(3)
    busy.faults[busy.texts_of[victim][0]] = RuntimeError()
    busy.step()
    assert len(busy.flying[PRIORITY_SLOT]) == 2
    busy.finish()
    assert (mate.status, victim.status) == ("ok", "error")


@pytest.mark.parametrize(("texts", "sizes"), [(3, [2, 1]), (4, [4])])
def test_a_batch_that_would_be_much_padding_stops_at_a_buckets_edge(bench, texts, sizes):
    bench.submit(*[9] * texts, lane="bulk")
    bench.finish()
    assert list(map(len, bench.batches)) == sizes


def test_room_that_the_next_text_is_too_long_for_goes_to_a_later_request(bench):
    first, second = bench.submit(30, 30, lane="bulk"), bench.submit(10, lane="bulk")
    bench.finish()
    assert bench.batches == [[first, second], [first]]


def test_bulk_keeps_its_share_under_a_flood_of_live_work(bench):
    bulk = bench.submit(*[10] * 400, lane="bulk")
    bench.submit(*[10] * 400)
    bench.step(100)
    share = sum(batch.count(bulk) for batch in bench.batches) / sum(map(len, bench.batches))
    assert share == pytest.approx(BULK_SHARE, abs=0.02)


def test_a_small_request_does_not_wait_for_all_of_a_large_one(bench):
    large, small = bench.submit(*[10] * 14), bench.submit(10)
    bench.step(2)
    assert bench.batches == [[large, large], [small, large]]


@pytest.mark.parametrize(("fault", "index"), [(math.nan, 1), (RuntimeError(), None)])
def test_a_fault_in_one_row_fails_only_its_request(bench, fault, index):
    before, victim, after = bench.submit(3), bench.submit(3, 3), bench.submit(3)
    bench.faults[bench.texts_of[victim][1]] = fault
    bench.finish()
    assert (victim.failure.code, victim.failure.index) == ("engine_error", index)
    assert before.status == after.status == "ok"


def test_small_requests_are_one_to_the_engine_up_to_a_short_batch(bench):
    bench.submit_together([7] * 5)
    bench.step()
    assert [state.lengths for state in bench.executor.states.values()] == [[7, 7], [7, 7], [7]]
    bench.finish()


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("fault", ["cancelled", "timed_out", math.nan, RuntimeError()], ids=str)
def test_a_member_of_a_group_ends_alone(bench, fault, steps):
    allotted = [2, 1 if fault == "timed_out" else 2]
    _, victim, _ = bench.submit_together([3, 3, 3], allotted)
    bench.step(steps)
    if fault == "cancelled":
        bench.client.abort([victim], cancelled())
    elif fault == "timed_out":
        bench.now += 1
    else:
        bench.faults[bench.texts_of[victim][0]] = fault
    bench.finish()
    code = fault if isinstance(fault, str) else "engine_error"
    assert {r: r.failure.code for r in bench.delivered if r.failure} == {victim: code}
    assert victim.failure.index == (0 if isinstance(fault, float) else None)


def test_a_lost_device_ends_the_loop_and_answers_nothing(bench):
    bench.submit(3)
    bench.faults[0] = EngineLost()
    with pytest.raises(EngineLost):
        bench.step(2)
    assert not bench.delivered


def tenants_bench(room=1):
    bench = Bench(room=room)
    bench.slack = 2 * room
    return bench


def test_a_tenant_is_admitted_and_runs_next_although_another_fills_the_lane():
    bench = tenants_bench()
    for _ in range(20):
        bench.submit(*[20] * 10, lane="bulk")
    bench.step(3)
    launched, quick = len(bench.batches), bench.submit(3, lane="bulk", share=Share("search", 1))
    bench.step()
    assert bench.batches[launched][0] is quick


@pytest.mark.parametrize(("long", "short"), [(3, 1), (1, 3)])
def test_tokens_follow_weights_although_short_texts_would_fill_every_gap(long, short):
    bench = tenants_bench(room=8)
    owners = set()
    for _ in range(60):
        owners.add(bench.submit(*[23] * 7, lane="bulk", share=Share("long", long)))
        for _ in range(3):
            bench.submit(*[4] * 7, lane="bulk", share=Share("short", short))
    bench.step(200)
    is_long = [owner in owners for batch in bench.batches for owner in batch]
    tokens = 23 * sum(is_long), 4 * is_long.count(False)
    assert tokens[0] / tokens[1] == pytest.approx(long / short, rel=0.1)


def test_a_tenant_that_keeps_coming_back_starves_no_other():
    bench = tenants_bench()
    steady = bench.submit(*[40] * 15, lane="bulk")
    for _ in range(40):
        bench.submit(40, lane="bulk", share=Share("returning", 1))
        bench.step()
    assert steady.has_ended


ACTIONS = st.one_of(
    st.tuples(
        st.sampled_from(["submit", "submit together"]),
        st.lists(st.integers(1, CAPPED), max_size=20),
        st.sampled_from(["live", "bulk"]),
        st.sampled_from([math.inf, math.inf, 0.5, 2]),
    ),
    st.tuples(
        st.sampled_from(["turn", "turn", "wait", "cancel", "break", "lag"]), st.integers(0, 50)
    ),
)


@given(st.lists(ACTIONS, min_size=5, max_size=60), st.sampled_from([0, PRIORITY]))
def test_any_history_keeps_the_limits_and_ends_each_request_once(actions, priority):
    bench, excused = Bench(priority), set()
    for action in actions:
        requests = list(bench.texts_of)
        match action:
            case ("submit", lengths, lane, allotted):
                bench.submit(*lengths, lane=lane, allotted=allotted)
            case ("submit together", lengths, lane, allotted):
                bench.submit_together(lengths, [allotted, allotted, allotted + 0.01, 3], lane)
            case ("turn", number):
                bench.step(1 + number % 3)
            case ("wait", number):
                bench.now += number / 50
            case ("lag", number):
                bench.is_slow = bool(number % 2)
            case ("cancel", number) if requests:
                excused.add(victim := requests[number % len(requests)])
                bench.client.abort([victim], cancelled())
            case ("break", number) if number in bench.owners:
                excused.add(bench.owners[number])
                bench.faults[number] = math.nan if number % 2 else RuntimeError()
    bench.finish()
    for request in set(bench.delivered) - excused:
        assert request.status == "ok" or (
            request.status == "timed_out" and request.deadline <= bench.now
        )
