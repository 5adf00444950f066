"""In-flight batching, with a tiny model that never stops by itself."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from encoderq_worker.backends.base import EngineLost
from encoderq_worker.core.errors import cancelled
from encoderq_worker.engine.micro_batch import LaneActivity, MicroBatchScheduler
from encoderq_worker.engine.request import Stage
from tests.support.generating import Rig, ids_of, write_tiny_t5

SLOTS = 4


@pytest.fixture
def rig(tiny_t5, backend):
    rig = Rig(tiny_t5, backend, decoder_slots=SLOTS)
    yield rig
    rig.step(2)
    assert rig.free_slots == SLOTS
    assert len(set(rig.delivered)) == len(rig.delivered)


def alone(rig, text, most):
    return ids_of(rig.run(texts=[text], max_new_tokens=most, lookahead=False))


def batch_sizes(steps):
    return [len(set(step.rows["slot"])) for step in steps]


def test_requests_join_and_leave_at_every_step(rig):
    long = rig.submit(texts=["long"], max_new_tokens=9, lookahead=False)
    rig.step(3)
    short = rig.submit(texts=["short"], max_new_tokens=2, lookahead=False)
    rig.finish(long)
    # A request's first step is the encoder's.
    assert batch_sizes(rig.steps) == [0, 1, 1, 1, 2, 2, 1, 1, 1, 1]
    assert rig.delivered == [short, long]
    assert ids_of(long) == alone(rig, "long", 9) != alone(rig, "short", 9)


def test_a_large_request_takes_turns_with_a_later_one(rig):
    texts = ["abcdefghijklmnopqrst"[n:] for n in range(20)]
    large = rig.submit(texts=list(texts), max_new_tokens=6)
    rig.step()
    small = rig.submit(texts=["small"], max_new_tokens=6)
    rig.finish(large, small)
    assert rig.delivered == [small, large]
    assert ids_of(large) == [alone(rig, text, 6)[0] for text in texts]


@pytest.mark.parametrize("lookahead", [False, [3, 3, 3]])
@pytest.mark.slow_variants
def test_live_work_pauses_bulk_work_down_to_its_share(rig, lookahead):
    texts = ["one", "two", "three", "four"]
    bulk = rig.submit(lane="bulk", texts=list(texts), max_new_tokens=512, lookahead=lookahead)
    # So that a paused context takes several steps to read again.
    rig.step(150)
    live = rig.submit(texts=["live"] * 8, max_new_tokens=3, lookahead=False)
    rig.step()
    assert len(rig.steps[-1].sources) == SLOTS - 1
    rig.finish(live)
    assert rig.delivered == [live]
    assert all(step.rows["past"].max() > 100 for step in rig.steps[150:])
    rig.finish(bulk)
    assert ids_of(bulk) == [alone(rig, text, 512)[0] for text in texts]


def test_bulk_work_is_not_starved(rig):
    live = rig.submit(texts=["live"] * 200, max_new_tokens=2)
    bulk = rig.submit(lane="bulk", texts=["bulk"] * 3, max_new_tokens=2)
    rig.finish(live, bulk)
    assert rig.delivered == [bulk, live]


def test_lookahead_is_off_under_load_unless_it_is_asked_for(rig, monkeypatch):
    monkeypatch.setattr(rig.real, "lookahead_batch_size", 1)
    unset = rig.submit(texts=["unset"], max_new_tokens=200)
    rig.step(3)
    assert len(rig.steps[-1].rows) > 1
    other = rig.submit(texts=["other"], max_new_tokens=200)
    rig.step(3)
    assert len(rig.steps[-1].rows) == 2
    asking = rig.submit(texts=["asking"], max_new_tokens=200, lookahead=[5, 3, 2])
    rig.step(3)
    assert 2 + 5 * 2 <= len(rig.steps[-1].rows) <= 2 + 7 * 2
    rig.client.abort([other, asking], cancelled())
    rig.step()
    assert len(rig.steps[-1].rows) > 1
    rig.finish(unset)
    assert ids_of(unset) == alone(rig, "unset", 200)


def test_a_termination_is_noted_at_once_and_applied_at_the_next_sync(rig):
    request = rig.submit(texts=["a", "b"], max_new_tokens=100)
    rig.step(3)
    rig.executor.terminate_request_sync(rig.executor.states[request.key], cancelled())
    assert rig.stage(request) is Stage.ENDED
    assert rig.free_slots == SLOTS - 2
    rig.step()
    assert (rig.free_slots, len(rig.steps), rig.delivered) == (SLOTS, 3, [request])
    assert request.status == "cancelled"


@pytest.mark.slow
def test_a_thousand_early_endings_leak_no_slot_and_change_no_mate(rig):
    chance, mates = random.Random(0), []
    for number in range(1000):
        if not mates or mates[-1].has_ended:
            mates.append(rig.submit(texts=["mate"], max_new_tokens=60))
        lane, lookahead = chance.choice(["live", "bulk"]), chance.choice([None, False, [2, 3, 2]])
        doomed = rig.submit(texts=["x", "y"], lane=lane, lookahead=lookahead, allotted=1)
        rig.step(chance.randint(2, 4))
        assert rig.stage(doomed) is Stage.RUNNING
        if number % 2:
            rig.client.abort([doomed], cancelled())
        else:
            rig.now += 1
        rig.step()
        assert doomed in rig.delivered[-2:]
        assert doomed.status == ("cancelled" if number % 2 else "timed_out")
        assert rig.free_slots >= SLOTS - 1
    rig.finish(*mates)
    expected = alone(rig, "mate", 60)
    assert all(ids_of(mate) == expected for mate in mates)


def test_an_ending_clears_the_texts_that_had_finished(rig):
    request = rig.submit(texts=["a"] * (SLOTS + 1), max_new_tokens=3, lookahead=False)
    rig.step(5)
    assert len(rig.executor.states[request.key].parts) == SLOTS
    rig.client.abort([request], cancelled())
    rig.step()
    assert ids_of(request) == []


@pytest.mark.parametrize("task", ["generate", "encode"])
def test_nan_fails_its_own_request_and_does_not_stay_in_the_slot(rig, task):
    mate = rig.submit(texts=["mate"], max_new_tokens=9)
    broken = rig.submit(task, texts=["fine", "a long text with z"])
    rig.finish(mate, broken)
    assert (broken.failure.code, broken.failure.index) == ("engine_error", 1)
    after = rig.run(texts=["mate"] * SLOTS, max_new_tokens=9)
    assert ids_of(after) == ids_of(mate) * SLOTS


def test_a_failed_step_is_run_again_and_only_its_cause_fails(rig):
    def forward_sync():
        output = rig.real.forward_sync()
        if np.any(rig.steps[-1].rows["encoded"] == len("_poison_")):
            raise RuntimeError("a fault for a test")
        return output

    rig.forward_sync = forward_sync
    mate = rig.submit(texts=["a", "b"], max_new_tokens=20)
    rig.step(3)
    poison = rig.submit(texts=["poison"])
    rig.finish(mate, poison)
    assert poison.failure.code == "engine_error"
    assert ids_of(mate) == alone(rig, "a", 20) + alone(rig, "b", 20)


def test_a_lost_device_ends_the_loop(tiny_t5):
    def forward_async(step):
        raise EngineLost("a fault for a test")

    rig = Rig(tiny_t5)
    rig.forward_async = forward_async
    with pytest.raises(EngineLost):
        rig.run(texts=["a"])


def test_values_beyond_fp16_are_handled(tmp_path, backend):
    model = write_tiny_t5(tmp_path / "loud", gain=150)
    ours, exact = (Rig(model, name).run("encode", texts=["text"]) for name in (backend, "cpu"))
    np.testing.assert_allclose(ours.result()["hidden"], exact.result()["hidden"], atol=0.05)


def timed_rig(model, activity):
    """A step takes a second for each slot that it feeds or fills."""

    def forward_sync():
        step = rig.steps[-1]
        rig.now += len(step.sources) + len(set(step.rows["slot"]))
        return rig.real.forward_sync()

    rig = Rig(model, decoder_slots=8, activity=activity)
    rig.forward_sync = forward_sync
    return rig


def test_on_the_cpu_live_work_steps_alone_and_bulk_work_keeps_its_share(tiny_t5):
    rig, texts = timed_rig(tiny_t5, LaneActivity()), ["one", "two", "three", "four", "five"]
    bulk = rig.submit(lane="bulk", texts=list(texts), max_new_tokens=100, lookahead=[3, 3, 3])
    rig.step(3)
    first, start = len(rig.steps), rig.now
    rig.finish(live := rig.submit(texts=["live"], max_new_tokens=200, lookahead=False))
    with_bulk = [size for size in batch_sizes(rig.steps[first:]) if size > 1]
    assert 0.05 < sum(with_bulk) / (rig.now - start) < 0.15
    rig.finish(bulk)
    assert ids_of(live) == alone(rig, "live", 200)
    assert ids_of(bulk) == [alone(rig, text, 100)[0] for text in texts]


def test_on_the_cpu_bulk_steps_wait_for_another_models_live_work(tiny_t5):
    rig = timed_rig(tiny_t5, activity := LaneActivity())
    other = Rig(tiny_t5, decoder_slots=2, activity=activity)
    bulk = rig.submit(lane="bulk", texts=["a"], max_new_tokens=50)
    rig.step(3)
    live = other.submit(texts=["live"], max_new_tokens=5)
    other.step()
    rig.step(10)
    assert len(rig.steps) == 3
    rig.now += 10
    rig.step(10)
    assert len(rig.steps) == 4
    other.finish(live)
    rig.step(10)
    assert len(rig.steps) == 14
    rig.finish(bulk)


def test_an_encoders_live_work_may_overtake_a_decoders_bulk_work(tiny_t5):
    rig = Rig(tiny_t5, decoder_slots=SLOTS, activity=(activity := LaneActivity()))
    sizes = ("max_batch_size", "max_num_tokens", "capped_num_tokens", "priority_num_tokens")
    limits = SimpleNamespace(
        **dict.fromkeys(sizes, 64), overtaken_num_tokens=64, buckets=[], shares_prefixes=False
    )
    encoder = MicroBatchScheduler(limits, lambda: rig.now, activity)
    assert not encoder.may_overtake
    bulk = rig.submit(lane="bulk", texts=["a"], max_new_tokens=100)
    rig.step()
    assert encoder.may_overtake
    # The decoder's steps count as bulk work's share.
    activity.owed_for_overtaking = 64
    assert not encoder.may_overtake
    rig.finish(bulk)
    assert encoder.may_overtake
