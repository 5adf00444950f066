import asyncio
import gc
import inspect

import numpy as np
import pytest

from encoderq import AsyncClient, Cancelled, Client, RequestError, TimedOut
from tests.support.models import assert_vectors_of
from tests.support.proxy import Proxy
from tests.support.site import PATIENCE_S, eventually, frozen


@pytest.fixture
async def client(served):
    async with AsyncClient(served.url) as client:
        yield client


def test_it_has_the_methods_of_the_blocking_client():
    def methods(kind):
        public = [name for name in dir(kind) if not name.startswith("_")]
        return {name: list(inspect.signature(getattr(kind, name)).parameters) for name in public}

    assert methods(AsyncClient) == methods(Client)


async def test_it_embeds_and_names_a_bad_text(client, tiny):
    assert await client.models() == ["tiny"]
    assert_vectors_of(tiny, ["a", "b"], (await client.embed(["a", "b"])).vectors)
    with pytest.raises(RequestError) as raised:
        await client.embed(["a", None])
    assert raised.value.index == 1


async def test_a_thousand_requests_at_once_take_few_connections(served, client, tiny):
    texts = list(map(str, range(1000)))
    before = served.redis.info("stats")["total_connections_received"]
    with frozen(served.workers[0]):
        handles = await asyncio.gather(*(client.submit("embed", texts=text) for text in texts))
        results = asyncio.gather(*(handle.get() for handle in handles))
        await asyncio.sleep(0.1)
    assert_vectors_of(tiny, texts, np.vstack([result.vectors for result in await results]))
    assert served.redis.info("stats")["total_connections_received"] - before < 10


def calls(site, *commands):
    counts = site.redis.info("commandstats")
    return sum(counts.get(f"cmdstat_{name}", {"calls": 0})["calls"] for name in commands)


async def test_requests_that_wait_are_not_polled_for(site):
    async with AsyncClient(site.url, model="tiny") as client:
        waiting = [asyncio.create_task(client.embed("a")) for _ in range(200)]
        # One of them blocks, for a second at a time.
        await asyncio.to_thread(eventually, lambda: calls(site, "blmove") >= 3)
        assert calls(site, "lindex", "exists", "eval") < 1000
        for task in waiting:
            task.cancel()
        await asyncio.wait(waiting)


@pytest.mark.parametrize("trouble", ["no tracking", "a cut", "a reply that is cut"])
async def test_many_waiters_get_their_replies_in_spite_of(served, tiny, trouble, monkeypatch):
    # So that no reply is found merely by the check that Redis still has the request.
    monkeypatch.setattr("encoderq.dispatcher.CHECK_S", 1000)
    texts = list(map(str, range(50)))
    with Proxy(served.server.port) as proxy:
        url = proxy.url
        if trouble == "no tracking":
            served.redis.execute_command("ACL SETUSER plain on >x ~* &* +@all -client|tracking")
            url = url.replace("//", "//plain:x@")
        async with AsyncClient(url, model="tiny") as client:
            with frozen(served.workers[0]):
                handles = [await client.submit("embed", texts=text) for text in texts]
                before = calls(served, "lindex")
                results = asyncio.gather(*(handle.get() for handle in handles))
                await asyncio.to_thread(eventually, lambda: calls(served, "lindex") >= before + 49)
                if trouble == "a cut":
                    proxy.cut("command", b"LINDEX")
                elif trouble == "a reply that is cut":
                    proxy.cut("midway", b"vectors")
            vectors = [result.vectors for result in await asyncio.wait_for(results, PATIENCE_S)]
        assert not proxy.faults
    assert_vectors_of(tiny, texts, np.vstack(vectors))


async def test_requests_that_nobody_answers_do_not_hold_up_others(served, client, tiny):
    stuck = [asyncio.create_task(client.embed("a", model="absent")) for _ in range(100)]
    await asyncio.to_thread(
        eventually, lambda: served.redis.xlen("encoderq:requests:absent:live") == 100
    )
    assert_vectors_of(tiny, "b", (await client.embed("b", timeout=60)).vectors)
    for task in stuck:
        task.cancel()
    await asyncio.wait(stuck)
    served.redis.delete("encoderq:requests:absent:live")


async def test_cancelling_the_task_cancels_the_request(served, client):
    with frozen(served.workers[0]):
        handle = await client.submit("embed", texts="unwanted", model="tiny")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(handle.get(), 0.01)
        eventually(lambda: handle.id in str(served.redis.xrange("encoderq:cancels")))
    with pytest.raises(Cancelled):
        await handle.get()


async def test_a_task_ends_in_whichever_turn_of_the_loop_it_is_cancelled(site):
    for turns in range(60):
        async with AsyncClient(site.url, model="tiny") as client:
            task = asyncio.create_task(client.embed("a", timeout=5))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task


def test_a_request_is_cancelled_even_if_its_loop_ends_first(site):
    client = AsyncClient(site.url, model="tiny")

    async def leave_early():
        task = asyncio.create_task(client.embed("a"))
        await asyncio.to_thread(eventually, lambda: site.redis.xlen(site.stream()))
        assert not task.done()

    asyncio.run(leave_early())
    eventually(lambda: site.redis.xlen("encoderq:cancels") == 1)


async def test_a_wait_that_ends_leaves_the_request_alive(served, client, tiny):
    with frozen(served.workers[0]):
        handle = await client.submit("embed", texts="a", model="tiny")
        with pytest.raises(TimeoutError):
            await handle.get(timeout=0.01)
    assert_vectors_of(tiny, "a", (await handle.get()).vectors)


async def test_a_job_is_cancelled(served, client):
    with frozen(served.workers[0]):
        handle = await client.submit("embed", texts="a", model="tiny", job="async")
        await client.cancel_job("async")
    with pytest.raises(Cancelled):
        await handle.get()


async def test_an_ended_wait_says_which_models_are_served(client):
    with pytest.raises(TimedOut, match="no live worker serves 'typo'; served are: tiny"):
        await client.embed("a", model="typo", allotted_ms=10)


def test_one_client_serves_one_loop_after_another(served, tiny):
    client = AsyncClient(served.url)
    for text in "ab":
        assert_vectors_of(tiny, text, asyncio.run(client.embed(text)).vectors)


async def test_a_connection_that_redis_closed_is_no_outage(site):
    async with AsyncClient(site.url, model="tiny", reconnect_s=0) as client:
        await client.submit("embed", texts="a")
        site.redis.client_kill_filter(_type="normal", skipme=True)
        await client.submit("embed", texts="b")
    assert site.redis.xlen(site.stream()) == 2


async def test_embed_iter_reads_an_asynchronous_source(client, tiny):
    async def texts():
        for text in "abcde":
            yield text

    vectors = [vector async for vector in client.embed_iter(texts(), batch_size=2, window=2)]
    assert_vectors_of(tiny, "abcde", vectors)


def test_connections_close_with_their_loop(served):
    def connections():
        return served.redis.info("clients")["connected_clients"]

    async def burst():
        await asyncio.gather(*(client.embed("a") for _ in range(10)))

    client, before = AsyncClient(served.url, model="tiny"), connections()
    gc.disable()
    try:
        for _ in range(20):
            asyncio.run(burst())
        # The worker may have opened a few more.
        eventually(lambda: connections() <= before + 5)
    finally:
        gc.enable()
