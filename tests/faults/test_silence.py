"""Connections go silent, and nothing says so."""

import asyncio
import time

import celery.exceptions
import kombu.pools
import pytest
import redis

from encoderq import AsyncClient, Client, keys
from encoderq.celery import make_app
from encoderq_ops.processes import free_port
from tests.support.celery_side import Theirs, message, push, state
from tests.support.models import assert_vectors_of
from tests.support.proxy import Proxy
from tests.support.site import PATIENCE_S, eventually, http_get


@pytest.fixture
def proxy(site):
    with Proxy(site.server.port) as proxy:
        yield proxy


def assert_a_chain_runs(site, name):
    options = {"task_id": name, "queue": "encoderq.tiny"}
    step = {"task": "encoderq.embed", "args": ["b"], "immutable": True, "options": options}
    push(site, message(kwargs={"texts": "a"}, workflow={"chain": [step]}))
    assert_vectors_of(site.model_folder, "b", state(site, name)["result"]["vectors"])


async def test_clients_chains_and_control_come_back(site, proxy, tiny):
    port = free_port()
    # With this lease, a claim whose answer is lost must be found by the worker itself.
    worker = site.start_worker("--redis", proxy.url, "--lease-s", 600, "--metrics-port", port)
    assert_a_chain_runs(site, "before")
    blocking, looped = Client(proxy.url, model="tiny"), AsyncClient(proxy.url, model="tiny")
    await asyncio.gather(*(asyncio.to_thread(blocking.embed, "a") for _ in range(4)))
    await asyncio.gather(*(looped.embed("a") for _ in range(40)))

    proxy.mute()
    results = await asyncio.gather(asyncio.to_thread(blocking.embed, "c"), looped.embed("d"))
    assert_vectors_of(tiny, "cd", [result.vectors[0] for result in results])
    assert_a_chain_runs(site, "after")
    kombu.pools.reset()
    with Theirs(site) as theirs:
        eventually(lambda: theirs.app.control.ping(timeout=1, limit=1))
    eventually(lambda: http_get(port, "/ready")[0] == 200)
    assert worker.stop() == 0
    await looped.close()


@pytest.mark.slow
def test_a_wait_for_a_celery_result_comes_back(site, proxy):
    with make_app(proxy.url) as app:
        result = app.send_task("encoderq.embed", ["a"], queue="encoderq.tiny")
        with pytest.raises(celery.exceptions.TimeoutError):
            result.get(timeout=0.1)
        proxy.mute()
        site.start_worker()
        assert result.get(timeout=PATIENCE_S)["tokens"] == [3]


@pytest.mark.slow
async def test_a_busy_event_loop_is_not_taken_for_a_silent_redis(site):
    async with AsyncClient(site.url, model="tiny") as client:
        handles = [await client.submit("embed", texts="a") for _ in range(200)]
        site.start_worker()
        site.wait_until_drained()
        reads = asyncio.gather(*(handle.get(0) for handle in handles))
        asyncio.get_running_loop().call_soon(time.sleep, 0.7)
        assert [result.tokens for result in await reads] == [[3]] * 200


@pytest.mark.parametrize("fault", ["muted", "never answers again", "stopped"])
@pytest.mark.slow
def test_sigterm_ends_a_worker_whose_redis_is_silent(site, proxy, fault):
    worker = site.start_worker("--redis", proxy.url)
    if fault == "stopped":
        site.server.stop()
    else:
        proxy.mute(later_ones_too=fault != "muted")
    # Celery's heartbeat comes every two seconds, and must be stuck by then.
    time.sleep(2.5)
    worker.process.terminate()
    assert worker.process.wait(PATIENCE_S) == 0


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.slow_variants
async def test_a_timeout_holds_while_redis_is_silent(proxy, kind):
    """The socket's own timeout would outlast the test."""
    client = kind(f"{proxy.url}?socket_timeout=3600", model="tiny")

    async def embed():
        if kind is Client:
            return await asyncio.to_thread(client.embed, "a", timeout=0.1)
        return await client.embed("a", timeout=0.1)

    with pytest.raises(TimeoutError, match="no live worker"):
        await embed()
    proxy.mute(later_ones_too=True)
    for _ in ("an open connection", "a new one"):
        with pytest.raises(TimeoutError, match="Redis is away"):
            await embed()


@pytest.mark.parametrize("refusal", ["NOREPLICAS", "BUSY"])
async def test_a_redis_that_cannot_write_for_a_while_is_an_outage(site, refusal):
    if refusal == "BUSY":
        site.redis.config_set("busy-reply-threshold", 1)
        endless, other = site.connection(), site.connection()
        endless.send_command("EVAL", "while true do end", 0)
    else:
        site.redis.config_set("min-replicas-to-write", 1)
    with pytest.raises(redis.ConnectionError, match=refusal):
        eventually(lambda: not Client(site.url, model="other", reconnect_s=0).submit("embed"))
    sending = asyncio.create_task(AsyncClient(site.url, model="tiny").submit("embed", texts="a"))
    assert not (await asyncio.wait([sending], timeout=0.1))[0]
    if refusal == "BUSY":
        other.send_command("SCRIPT", "KILL")
    else:
        site.redis.config_set("min-replicas-to-write", 0)
    await sending
    assert site.redis.xlen(keys.requests("tiny", "live")) == 1
