"""Both clients against a real Redis that restarts, forgets, fills up and is cut off."""

import asyncio
import inspect
import math
import re
import signal
from contextlib import nullcontext

import msgpack
import pytest

from encoderq import AsyncClient, Cancelled, Client, QueueFull, RequestLost, dispatcher
from tests.support.models import assert_vectors_of
from tests.support.proxy import Proxy
from tests.support.site import PATIENCE_S, Site, eventually, frozen


@pytest.fixture(params=[Client, AsyncClient])
async def connect(request):
    clients = []

    def connect(url, **settings):
        clients.append(request.param(url, model="tiny", **{"reconnect_s": PATIENCE_S, **settings}))
        return clients[-1]

    yield connect
    for client in clients:
        await start(client.close)


@pytest.fixture(scope="module")
def _durable(tmp_path_factory, tiny):
    options = ("--appendonly", "yes", "--appendfsync", "always")
    with Site(tmp_path_factory.mktemp("durable"), tiny, *options) as site:
        site.start_worker("--backend", "cpu")
        yield site


@pytest.fixture
def durable(_durable):
    """A worker on a Redis that keeps all it has acknowledged."""
    yield _durable
    _durable.redis.config_set("maxmemory", 0)
    _durable.wait_until_drained()


def start(method, *arguments, **keywords):
    """A task for a method of either client."""
    if inspect.iscoroutinefunction(method):
        return asyncio.create_task(method(*arguments, **keywords))
    return asyncio.create_task(asyncio.to_thread(method, *arguments, **keywords))


async def until(condition):
    await asyncio.to_thread(eventually, condition)


def refusals(site):
    # redis-py 5 leaves the count as text.
    counted = site.redis.info("errorstats").get("errorstat_OOM", 0)
    return int(re.search(r"\d+", str(counted))[0])


def start_redis(site):
    site.server.start()
    site.server.wait_until_ready()
    site.redis.connection_pool.disconnect()


async def test_waits_and_new_calls_ride_out_a_restart(durable, connect, tiny):
    client, before = connect(durable.url), durable.requests_ever()
    with frozen(durable.workers[0]):
        waiting = start(client.embed, "a")
        await until(lambda: durable.redis.xlen(durable.stream()))
        durable.server.stop(signal.SIGKILL)
        sending = start(client.embed, "b")
        assert not (await asyncio.wait([waiting, sending], timeout=0.1))[0]
        start_redis(durable)
    assert_vectors_of(tiny, "a", (await waiting).vectors)
    assert_vectors_of(tiny, "b", (await sending).vectors)
    assert durable.requests_ever() == before + 2


async def test_a_call_is_sent_again_if_redis_lost_it(site, connect, monkeypatch):
    monkeypatch.setattr(dispatcher, "CHECK_S", 0)
    client = connect(site.url)
    call = start(client.embed, iter(["a"]), timeout=PATIENCE_S)
    await until(lambda: site.redis.xlen(site.stream()))
    ((_, sent),) = site.redis.xrange(site.stream())
    site.server.stop(signal.SIGKILL)
    start_redis(site)
    await until(lambda: site.redis.xlen(site.stream()))
    assert [fields for _, fields in site.redis.xrange(site.stream())] == [sent]

    reply = {"status": "cancelled", "error": {"message": "the end"}}
    name = msgpack.unpackb(sent[b"request"])["id"]
    site.redis.rpush(f"encoderq:replies:{name}", msgpack.packb(reply))
    with pytest.raises(Cancelled, match="the end"):
        await call


@pytest.mark.parametrize("timeout", [0, None])
async def test_a_handle_says_that_redis_lost_its_request(site, connect, monkeypatch, timeout):
    monkeypatch.setattr(dispatcher, "CHECK_S", 0)
    handle = await start(connect(site.url).submit, "embed", texts="a")
    site.redis.flushall()
    with pytest.raises(RequestLost):
        await start(handle.get, timeout)


async def test_sending_and_cancelling_survive_a_flushed_script_cache(site, connect):
    client = connect(site.url, reconnect_s=0)
    for _ in range(2):
        handle = await start(client.submit, "embed", texts="a")
        await start(handle.cancel)
        site.redis.script_flush()
    assert site.redis.xlen(site.stream()) == site.redis.xlen("encoderq:cancels") == 2


async def test_a_full_redis_takes_no_request_but_still_cancels_and_answers(durable, connect, tiny):
    client = connect(durable.url, queue_timeout_s=0)
    with frozen(durable.workers[0]):
        kept, unwanted = [await start(client.submit, "embed", texts=text) for text in "ab"]
        durable.redis.config_set("maxmemory", 1)
        with pytest.raises(QueueFull, match="maxmemory"):
            await start(client.embed, "c")
        with pytest.raises(TimeoutError):
            await start(kept.get, 0.05)
        await start(unwanted.cancel)
    assert_vectors_of(tiny, "a", (await start(kept.get)).vectors)
    with pytest.raises(Cancelled):
        await start(unwanted.get)


async def test_a_call_waits_until_a_full_redis_has_room(durable, connect, tiny):
    with frozen(durable.workers[0]):
        durable.redis.config_set("maxmemory", 1)
        before = refusals(durable)
        call = start(connect(durable.url, queue_timeout_s=None).embed, "a")
        await until(lambda: refusals(durable) > before + 2)
        durable.redis.config_set("maxmemory", 0)
    assert_vectors_of(tiny, "a", (await call).vectors)


async def test_a_call_waits_at_the_queue_bound_until_a_worker_makes_room(durable, connect, tiny):
    client = connect(durable.url, max_queued=2, queue_timeout_s=None)
    with frozen(durable.workers[0]):
        calls = [start(client.embed, text) for text in "abcde"]
        await until(lambda: durable.redis.xlen(durable.stream()) >= 2)
        with pytest.raises(QueueFull, match="max_queued"):
            await start(connect(durable.url, max_queued=2, queue_timeout_s=0.1).embed, "f")
        assert durable.redis.xlen(durable.stream()) == 2
    assert_vectors_of(tiny, "abcde", [(await call).vectors[0] for call in calls])


@pytest.mark.parametrize("is_connected", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        ("command", b"EVALSHA"),
        ("answer", b"EVALSHA"),
        ("command", b"BLMOVE"),
        ("answer", b"BLMOVE"),
        ("midway", b"vectors"),
    ],
    ids=str,
)
async def test_a_cut_connection_neither_doubles_a_request_nor_loses_its_reply(
    durable, connect, tiny, fault, is_connected
):
    with Proxy(durable.server.port) as proxy:
        client = connect(proxy.url)
        await start((client if is_connected else durable.client).embed, "loads the script")
        before = durable.requests_ever()
        proxy.cut(*fault)
        proxy.cut(*fault)
        # Else the reply could be there before a second wait begins.
        with frozen(durable.workers[0]) if fault[1] == b"BLMOVE" else nullcontext():
            call = start(client.embed, "a", timeout=PATIENCE_S)
            await until(lambda: not proxy.faults)
        result = await call
    assert_vectors_of(tiny, "a", result.vectors)
    assert durable.requests_ever() == before + 1


async def test_an_attempt_that_arrives_after_its_retry_was_answered_adds_nothing(durable, connect):
    with Proxy(durable.server.port) as proxy:
        client = connect(proxy.url)
        proxy.cut("command", b"EVALSHA")
        handle = await start(client.submit, "embed", texts="a")
        await start(handle.get)
        await until(lambda: not durable.redis.exists(f"encoderq:replies:{handle.id}"))
        before = durable.requests_ever()
        assert re.search(rb"\$\d+\r\n\d+-\d+\r\n$", proxy.deliver_late())
    assert durable.requests_ever() == before


async def test_all_that_a_client_leaves_in_redis_expires(durable, connect):
    client, before = connect(durable.url, reconnect_s=math.inf), set(durable.redis.keys())
    with frozen(durable.workers[0]):
        unread = await start(client.submit, "embed", texts="a")
        with pytest.raises(TimeoutError):
            await start(client.embed, "given up", timeout=0.01)
    durable.wait_until_drained()
    # As by a client that died between reading a reply and removing it.
    durable.redis.blmove(*[f"encoderq:replies:{unread.id}"] * 2, 1, "LEFT", "LEFT")
    # Workers trim the cancels.
    left = set(durable.redis.keys()) - before - {b"encoderq:cancels"}
    assert {b"sent", b"replies"} <= {key.split(b":")[1] for key in left}
    assert [key for key in left if durable.redis.ttl(key) == -1] == []
