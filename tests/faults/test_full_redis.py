"""Redis is at its maxmemory, with noeviction."""

import json
import signal
from contextlib import suppress
from itertools import count

import kombu.pools
import msgpack
import numpy as np
import pytest
import redis
from celery import chord

from encoderq import AsyncClient, keys
from encoderq_ops.processes import free_port
from tests.support.celery_side import Theirs, message, push, state
from tests.support.models import assert_vectors_of, write_tiny_model
from tests.support.site import PATIENCE_S, Site, encoderq, eventually, http_get, log_of, vectors_in

MB = 1 << 20
TEXTS = [f"{number} a" for number in range(256)]


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("idle") / "idle", layers=0)


@pytest.fixture
def site(tmp_path, idle):
    with Site(tmp_path, idle) as site:
        yield site


def used(site):
    return site.redis.info("memory")["used_memory"]


def leave_room(site, spare):
    site.redis.config_set("maxmemory", limit := used(site) + spare)
    return limit


def is_paused(worker):
    return any("bulk work is paused" in line["event"] for line in log_of(worker))


def test_a_worker_that_starts_on_a_full_redis_drains_it(site):
    step = {"task": "theirs.echo", "args": [], "kwargs": {}, "options": {}}
    push(site, *(message(kwargs={"texts": "a"}, workflow={"chain": [step]}) for _ in range(20)))
    with Theirs(site) as theirs:
        summary = chord(
            [theirs.embed("a"), theirs.embed("b")], theirs.embed("c").set(immutable=True)
        )
        last = summary.delay().id
    leave_room(site, 2 * MB)
    with suppress(redis.OutOfMemoryError):
        for sent in count():
            site.send(("live", "bulk")[sent % 2], texts="a " * 500, reply_to="unread")
    # However much the worker frees, it stays full.
    site.redis.config_set("maxmemory", 1)

    port = free_port()
    site.start_worker("--metrics-port", port)
    site.wait_until_drained()
    assert site.redis.llen("encoderq:replies:unread") == sent
    assert (site.redis.llen("celery"), state(site, last)["status"]) == (20, "SUCCESS")
    eventually(lambda: http_get(port, "/ready")[0] == 200)
    site.redis.config_set("maxmemory", 0)
    kombu.pools.reset()
    with Theirs(site) as theirs:
        eventually(lambda: theirs.app.control.ping(timeout=1, limit=1))


@pytest.fixture
def backlog(site):
    """Bulk requests whose replies would take four times the limit."""
    names = [site.send("bulk", texts=TEXTS, job="night") for _ in range(500)]
    site.redis.config_set("maxmemory", 8 * MB)
    return names


def test_bulk_work_pauses_near_the_limit_and_goes_on_as_replies_are_read(site, idle, backlog):
    port = free_port()
    worker = site.start_worker("--metrics-port", port, "--engine-timeout-s", 2)
    eventually(lambda: is_paused(worker))
    eventually(lambda: "is paused" in encoderq("status", "--redis", site.url).stdout)
    site.let_pass(1100)
    assert 8 * MB < used(site) < 1.25 * 8 * MB
    assert http_get(port, "/ready")[0] == 200

    # A script can write to a full Redis, as the worker's own do.
    request = msgpack.packb({"id": "live", "task": "embed", "texts": TEXTS})
    add = "redis.call('DEL', 'nothing') redis.call('XADD', KEYS[1], '*', 'request', ARGV[1])"
    site.redis.eval(add, 1, site.stream("live"), request)
    assert site.reply("live")["status"] == "ok"

    for name in backlog:
        reply = site.reply(name)
        assert (reply["status"], used(site) < 1.25 * 8 * MB) == ("ok", True)
    assert_vectors_of(idle, TEXTS, vectors_in(reply))


@pytest.mark.slow
def test_paused_requests_can_be_cancelled(site, backlog):
    worker = site.start_worker()
    eventually(lambda: is_paused(worker))
    site.client.cancel_job("night")
    site.wait_until_drained()
    statuses = [site.reply(name)["status"] for name in backlog]
    assert set(statuses) == {"ok", "cancelled"}
    assert statuses.count("ok") < 200


@pytest.mark.slow
def test_a_paused_worker_takes_over_the_request_that_a_reader_waits_for(site, backlog):
    site.redis.xgroup_create(site.stream("bulk"), keys.GROUP, "0")
    site.redis.xreadgroup(keys.GROUP, "other", {site.stream("bulk"): ">"}, count=1)
    worker = site.start_worker("--lease-s", 600, "--max-batch-size", 16)
    eventually(lambda: is_paused(worker))
    site.let_pass(500)
    (lease,) = site.redis.xpending_range(site.stream("bulk"), keys.GROUP, "-", "+", 1)
    site.redis.xclaim(
        site.stream("bulk"), keys.GROUP, "other", 0, [lease["message_id"]], time=1, justid=True
    )
    assert site.reply(backlog[0])["status"] == "ok"
    worker.stop(signal.SIGKILL)


@pytest.mark.slow
def test_celerys_results_do_not_pause_since_reading_frees_none(site):
    tasks = [message(str(number), {"texts": TEXTS}) for number in range(30)]
    site.redis.lpush(keys.celery_lists(site.model, "bulk")[0], *map(json.dumps, tasks))
    site.redis.config_set("maxmemory", 1)
    site.start_worker()
    assert {state(site, str(number))["status"] for number in range(30)} == {"SUCCESS"}


def test_the_commands_work_on_a_full_redis(site, backlog):
    site.redis.config_set("maxmemory", 1)
    for command in (["status"], ["cancel", "some"], ["drop", site.model, "--yes"]):
        assert encoderq(*command, "--redis", site.url).returncode == 0
    assert not site.redis.exists(site.stream("bulk"))


@pytest.mark.slow
def test_the_pause_can_be_turned_off(site, backlog):
    site.start_worker("--no-pause-bulk")
    site.wait_until_drained()
    assert site.redis.exists(*(keys.REPLIES + name for name in backlog)) == len(backlog)


@pytest.mark.slow
def test_bulk_work_goes_on_for_a_reader_when_something_else_fills_redis(site):
    names = [site.send("bulk", texts=TEXTS) for _ in range(20)]
    site.redis.config_set("maxmemory", 1)
    site.start_worker()
    assert [site.reply(name)["status"] for name in names] == ["ok"] * 20


@pytest.fixture
def tight(site):
    """A worker, and less room than one window of replies takes."""
    site.start_worker()
    site.client.embed(TEXTS, timeout=PATIENCE_S)
    leave_room(site, MB)
    return site


def test_embed_iter_reads_its_own_replies_to_make_room(tight, idle):
    def texts():
        yield from TEXTS * 40
        eventually(lambda: used(tight) > tight.redis.info("memory")["maxmemory"] + MB // 8)
        yield from TEXTS * 160

    vectors = tight.client.embed_iter(texts(), batch_size=1024, timeout=PATIENCE_S)
    assert_vectors_of(idle, TEXTS, np.array(list(vectors))[-256:])


@pytest.mark.slow
def test_the_command_reads_its_own_replies_to_make_room(tight, idle, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS * 400))
    # Its window is so wide that replies fill Redis while it is still sending.
    flags = ["--out", tmp_path / "out.npy", "--window", 400, "--redis", tight.url]
    assert encoderq("embed", tmp_path / "in.txt", *flags).returncode == 0
    assert_vectors_of(idle, TEXTS, np.load(tmp_path / "out.npy")[-256:])


@pytest.mark.parametrize("how", ["waiting", "polling", "awaiting"])
@pytest.mark.slow
async def test_a_client_that_wants_its_last_reply_first_still_gets_it(site, idle, how):
    client = AsyncClient(site.url, model="idle") if how == "awaiting" else site.client
    handles = [client.submit("embed", texts=TEXTS, lane="bulk") for _ in range(200)]
    handles = [await handle for handle in handles] if how == "awaiting" else handles
    leave_room(site, MB)
    site.start_worker()

    def poll():
        with suppress(TimeoutError):
            return handles[-1].get(0)

    if how == "awaiting":
        results = [await handle.get(PATIENCE_S) for handle in reversed(handles)]
    else:
        results = [eventually(poll)] if how == "polling" else []
        results += [handle.get(PATIENCE_S) for handle in reversed(handles)]
    for result in (results[0], results[-1]):
        assert_vectors_of(idle, TEXTS, result.vectors)
