"""One worker lives through all of these."""

import signal

import kombu.pools
import pytest
import redis

from encoderq import Client, keys
from tests.harness.run import DURABLE
from tests.support.celery_side import Theirs, message, push, state
from tests.support.models import assert_vectors_of
from tests.support.site import PATIENCE_S, Site, eventually, frozen, log_of, vectors_in


@pytest.fixture(scope="module")
def durable(tmp_path_factory, tiny):
    with Site(tmp_path_factory.mktemp("durable"), tiny, *DURABLE) as site:
        site.start_worker("--max-num-tokens", 64, faulty=True)
        yield site
        assert site.workers[0].process.poll() is None


def destroy_groups(site):
    for lane in keys.LANES:
        for stream in keys.streams(site.model, lane):
            site.redis.xgroup_destroy(stream, keys.GROUP)


def cut_connections(site):
    for kind in ("normal", "pubsub"):
        site.redis.client_kill_filter(_type=kind)


FAULTS = {
    "killed": lambda site: site.restart_redis(signal.SIGKILL),
    "shut down": lambda site: site.restart_redis(signal.SIGTERM),
    "scripts flushed": lambda site: site.redis.script_flush(),
    "groups lost": destroy_groups,
    "connections cut": cut_connections,
}


def assert_control_works(site):
    # This process's own idle connections did not outlive the fault.
    kombu.pools.reset()
    with Theirs(site) as theirs:
        control = theirs.app.control
        eventually(lambda: control.ping(timeout=1, limit=1))
        control.revoke(name := f"revoked-{site.now_ms()}", reply=True, timeout=PATIENCE_S, limit=1)
    assert site.ask(id=name, texts="a")["status"] == "cancelled"


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow_variants
def test_what_was_held_or_queued_is_answered_once(durable, tiny, fault):
    site = durable
    site.redis.delete("test:launched")
    held = site.send(texts="hold")
    site.wait_until_launched("hold")
    # More than the worker has room for.
    texts = [f"{number} " + "a" * 50 for number in range(120)]
    queued = [site.send(texts=text) for text in texts]
    push(site, message(fault, {"texts": "b"}))

    FAULTS[fault](site)
    site.release()
    assert site.only_reply(held)["status"] == "ok"
    for text, request in zip(texts, queued, strict=True):
        assert_vectors_of(tiny, [text], vectors_in(site.only_reply(request)))
    assert state(site, fault)["status"] == "SUCCESS"
    assert site.launched().count("hold") == 1
    assert_control_works(site)


@pytest.mark.parametrize("texts_each", [1, 80])
@pytest.mark.parametrize("change", ["one answered", "one not pending", "list exists"])
def test_replies_to_one_list_are_written_once_each(durable, tiny, texts_each, change):
    site, inbox = durable, f"run-{texts_each}-{change}"
    texts = {}
    with frozen(site.workers[0]):
        held = site.send(texts="hold")
        for word in "abc":
            texts[site.send(texts=[word] * texts_each, reply_to=inbox)] = [word] * texts_each
    stream, expected = site.stream(), set(texts)
    eventually(lambda: site.redis.xpending(stream, keys.GROUP)["pending"] == 4)
    middle = site.redis.xrange(stream)[2][0]
    if change == "list exists":
        site.redis.rpush(keys.REPLIES + inbox, b"earlier")
    else:
        site.redis.xack(stream, keys.GROUP, middle)
    if change == "one answered":
        site.redis.xdel(stream, middle)
        expected.remove(list(texts)[1])
    site.release()
    site.only_reply(held)
    eventually(lambda: not site.redis.xlen(stream))
    if change == "list exists":
        assert site.redis.lpop(keys.REPLIES + inbox) == b"earlier"
    replies = [site.reply(inbox) for _ in expected]
    assert {reply["id"] for reply in replies} == expected
    for reply in replies:
        assert_vectors_of(tiny, texts[reply["id"]], vectors_in(reply))
    assert not site.redis.exists(keys.REPLIES + inbox)
    assert not site.redis.xpending(stream, keys.GROUP)["pending"]


@pytest.mark.parametrize("fault", ["scripts flushed", "full", "key taken", "no renaming", None])
def test_large_replies_arrive_once_and_leave_nothing_behind(durable, tiny, fault):
    site, texts, inbox = durable, list("abcdefghij") * 8, f"large-{fault}"
    with frozen(site.workers[0]):
        alone = site.send(texts=texts)
        shared = {site.send(texts=texts, reply_to=inbox) for _ in range(3)}
        if fault == "key taken":
            site.redis.set(keys.REPLIES + site.send(texts=texts, id="taken"), "theirs")
        elif fault == "full":
            site.redis.config_set("maxmemory", 1)
        elif fault == "no renaming":
            site.redis.execute_command("ACL", "SETUSER", "default", "-renamenx")
        elif fault:
            FAULTS[fault](site)
    try:
        replies = [site.reply(alone), *(site.reply(inbox) for _ in shared)]
    finally:
        site.redis.config_set("maxmemory", 0)
        site.redis.execute_command("ACL", "SETUSER", "default", "+renamenx")
    assert {reply["id"] for reply in replies} == {alone, *shared}
    for reply in replies:
        assert_vectors_of(tiny, texts, vectors_in(reply))
    eventually(lambda: not site.redis.xlen(site.stream()))
    assert not site.redis.exists(keys.REPLIES + alone, keys.REPLIES + inbox)
    assert not site.redis.keys("encoderq:staged:*")
    assert site.redis.getdel(keys.REPLIES + "taken") == (
        b"theirs" if fault == "key taken" else None
    )


def test_a_large_reply_expires(durable):
    key = keys.REPLIES + durable.send(texts=["a"] * 80)
    eventually(lambda: durable.redis.exists(key))
    assert durable.redis.ttl(key) > 0


def test_a_redis_that_lost_everything_is_served_again(durable):
    durable.redis.flushall()
    assert durable.ask(texts="a")["status"] == "ok"
    eventually(lambda: durable.redis.hexists("encoderq:models", "tiny"))
    assert_control_works(durable)


def test_a_full_redis_refuses_new_requests_and_the_queued_are_answered(durable):
    site, worker = durable, durable.workers[0].process
    worker.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: not site.is_claiming())
        queued = [site.send(texts="a") for _ in range(200)]
        push(site, *(message(f"full-{number}", {"texts": "a"}) for number in range(200)))
        site.redis.config_set("maxmemory", 1)
        with pytest.raises(redis.exceptions.OutOfMemoryError):
            site.send(texts="a")
        with Client(site.url) as client:
            client.cancel(queued[-1])
    finally:
        worker.send_signal(signal.SIGCONT)
    try:
        statuses = [site.reply(request)["status"] for request in queued]
        assert statuses == ["ok"] * 199 + ["cancelled"]
        assert {state(site, f"full-{number}")["status"] for number in range(200)} == {"SUCCESS"}
    finally:
        site.redis.config_set("maxmemory", 0)
    assert_control_works(site)


def test_a_worker_warns_of_a_redis_that_can_lose_requests(durable, site):
    def warnings(worker):
        log = log_of(worker)
        ready = [line["event"] for line in log].index("ready")
        return " ".join(line["event"] for line in log[:ready] if line["level"] == "warning")

    site.redis.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    worker = site.start_worker()
    eventually(lambda: any(line["event"] == "ready" for line in log_of(worker)))
    assert "appendonly yes" in warnings(worker)
    assert "noeviction" in warnings(worker)
    assert "Redis" not in warnings(durable.workers[0])
