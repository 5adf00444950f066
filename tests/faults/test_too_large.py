"""Redis takes less at once than a worker's limits allow."""

import os

import pytest

from encoderq import RequestError, keys
from tests.support.celery_side import message, push, state
from tests.support.models import assert_vectors_of
from tests.support.site import PATIENCE_S, Site, eventually, frozen, vectors_in


@pytest.fixture(scope="module", params=["proto-max-bulk-len", "client-query-buffer-limit"])
def limited(request, tmp_path_factory, tiny):
    with Site(tmp_path_factory.mktemp("limited"), tiny, f"--{request.param}", "1mb") as site:
        site.start_worker()
        yield site


@pytest.mark.slow_variants
def test_a_reply_that_redis_refuses_fails_alone(limited, tiny):
    with frozen(limited.workers[0]):
        # Together these are too large as well.
        mates = [limited.send(texts=["b"] * 1000) for _ in range(6)]
        large = limited.send(texts=["a"] * 8000)
        push(limited, message("task", {"texts": ["a"] * 8000}))
    error = limited.reply(large)["error"]
    assert (error["code"], "proto-max-bulk-len" in error["message"]) == ("too_large", True)
    assert state(limited, "task")["result"]["exc_message"][1] == "too_large"
    for mate in mates:
        assert_vectors_of(tiny, "b", vectors_in(limited.only_reply(mate))[-1:])


def test_a_request_that_redis_refuses_is_named(limited):
    with pytest.raises(RequestError, match="proto-max-bulk-len") as raised:
        limited.client.embed("a " * 1_000_000, timeout=PATIENCE_S)
    assert raised.value.code == "too_large"
    assert limited.client.embed("a", timeout=PATIENCE_S).tokens == [3]


def test_a_step_that_redis_refuses_fails_its_chain_and_no_other(limited):
    def chain(name, count):
        step = {"task": "theirs.echo", "args": [], "kwargs": {}, "options": {"task_id": name}}
        return message(kwargs={"texts": ["a"] * count}, workflow={"chain": [step]})

    # The result fits, and its message in base64 does not.
    push(limited, chain("large", 1300), chain("small", 1))
    assert "could not be sent" in state(limited, "large")["result"]["exc_message"][0]
    limited.wait_until_drained()
    assert (limited.redis.llen("celery"), limited.redis.xlen(keys.DEAD)) == (1, 1)


def test_a_large_request_is_not_blamed_while_redis_loads_its_data(tmp_path, tiny):
    slow = ("--key-load-delay", "2000", "--loading-process-events-interval-bytes", "1024")
    with Site(tmp_path, tiny, "--enable-debug-command", "yes", *slow) as site:
        site.redis.mset({str(number): os.urandom(1024) for number in range(500)})
        site.connection().send_command("DEBUG", "RELOAD")
        eventually(lambda: site.redis.info("persistence")["loading"])
        site.client.submit("embed", texts="a " * 1_000_000)
        assert site.redis.xlen(site.stream()) == 1


@pytest.mark.slow
def test_a_lane_that_redis_refuses_does_not_stop_takeover_in_another(site):
    site.redis.set(site.stream("bulk"), "not a stream")
    site.redis.xgroup_create(site.stream(), keys.GROUP, mkstream=True)
    worker = site.start_worker("--lease-s", 1)
    with frozen(worker):
        orphan = site.send(texts="a")
        site.redis.xreadgroup(keys.GROUP, "dead", {site.stream(): ">"})
    assert site.reply(orphan)["status"] == "ok"
