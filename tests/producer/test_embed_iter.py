from concurrent.futures import ThreadPoolExecutor
from itertools import count

import msgpack
import pytest
import redis

from encoderq import Client, ModelChanged, RequestError, window
from tests.support.models import assert_vectors_of, write_tiny_model
from tests.support.site import eventually


def test_vectors_come_in_order(served, tiny):
    texts = list(map(str, range(100)))
    assert_vectors_of(tiny, texts, list(served.client.embed_iter(iter(texts), batch_size=7)))
    assert list(served.client.embed_iter([])) == []


def test_it_reads_one_window_ahead(served):
    numbers = count()
    vectors = served.client.embed_iter(map(str, numbers), batch_size=3, window=4)
    next(vectors)
    vectors.close()
    assert next(numbers) == 12


def test_it_takes_the_bulk_lane_and_cancels_what_it_gives_up(site):
    with pytest.raises(TimeoutError, match="no live worker"):
        next(site.client.embed_iter(map(str, count()), batch_size=2, window=3, timeout=0.01))
    sent = [msgpack.unpackb(x[b"request"])["id"] for _, x in site.redis.xrange(site.stream("bulk"))]
    assert len(sent) == 3
    assert [x[b"id"].decode() for _, x in site.redis.xrange("encoderq:cancels")] == sent


def test_each_text_gets_a_vector_or_its_own_failure(served, tiny):
    bad = {0: None, 3: "\ud800", 4: "nan", 9: "fail", 10: "z " * 100, 13: 7}
    texts = [bad.get(number, f"t{number}") for number in range(14)]
    items = list(
        served.client.embed_iter(texts, batch_size=6, return_errors=True, overflow="error")
    )
    assert {x.index: x.code for x in items if isinstance(x, RequestError)} == {
        **dict.fromkeys([0, 3, 13], "invalid_request"),
        **dict.fromkeys([4, 9], "engine_error"),
        10: "too_large",
    }
    good = [number for number in range(14) if number not in bad]
    assert_vectors_of(tiny, [texts[n] for n in good], [items[n] for n in good])


def test_by_default_a_failure_is_raised_in_its_turn(served):
    vectors = served.client.embed_iter(["a", "b", "c", None, "d"], batch_size=2)
    assert len([next(vectors) for _ in range(3)]) == 3
    with pytest.raises(RequestError, match="the text must be text") as raised:
        next(vectors)
    assert raised.value.index == 3


@pytest.mark.parametrize("options", [{"dimensions": 1000}, {"prompt": "fail "}])
def test_a_fault_of_no_text_is_raised_and_not_blamed_on_all(served, options):
    with pytest.raises(RequestError):
        next(served.client.embed_iter(["a", "b"], return_errors=True, **options))


def test_batches_that_redis_lost_are_sent_again(site, tiny, monkeypatch):
    monkeypatch.setattr(window, "CHECK_S", 0.05)
    with ThreadPoolExecutor() as thread:
        vectors = thread.submit(
            list, site.client.embed_iter(["a", "b", "c"], batch_size=1, timeout=60)
        )
        eventually(lambda: site.redis.xlen(site.stream("bulk")) == 3)
        site.redis.flushall()
        site.start_worker()
        assert_vectors_of(tiny, "abc", vectors.result())


def test_it_ends_if_redis_stays_away(site, monkeypatch):
    monkeypatch.setattr(window, "CHECK_S", 0.01)

    def texts():
        yield "a"
        site.server.stop()

    client = Client(site.url, model="tiny", reconnect_s=0.2)
    with pytest.raises(redis.ConnectionError):
        next(client.embed_iter(texts(), batch_size=1))


@pytest.mark.slow
def test_vectors_of_two_revisions_are_never_mixed(site, tmp_path):
    worker = site.start_worker()
    vectors = site.client.embed_iter(["a", "b"], batch_size=1, window=1)
    next(vectors)
    worker.stop()
    site.model_folder = write_tiny_model(tmp_path / "other" / "tiny", seed=1)
    site.start_worker()
    with pytest.raises(ModelChanged):
        next(vectors)
