"""Redis's primary moves, and clients, workers, Celery and the commands follow it."""

import signal

import msgpack
import pytest
import redis

from encoderq import AsyncClient, Cancelled, Client, NotReplicated, keys
from encoderq.celery import make_app
from encoderq.connection import connect
from encoderq_ops.processes import free_port
from tests.support.celery_side import message, push
from tests.support.models import assert_vectors_of
from tests.support.replicated import OneAddressSite, SentinelSite
from tests.support.site import PATIENCE_S, encoderq, eventually, frozen, log_of, vectors_in

NEXT_STEP = {"task": "theirs.echo", "args": [], "kwargs": {}, "options": {}}


@pytest.fixture(scope="module")
def watched(tmp_path_factory, tiny):
    with SentinelSite(tmp_path_factory.mktemp("sentinel"), tiny, password="s3cr3t") as site:
        site.start_worker("--lease-s", 600)
        yield site


@pytest.fixture(params=["FAILOVER", "SENTINEL FAILOVER", "kill"])
def moving(request, tmp_path, tiny):
    """A site with a worker, and what moves its primary."""
    if request.param == "FAILOVER":
        with OneAddressSite(tmp_path, tiny) as site:
            site.start_worker("--lease-s", 600)
            yield site, site.fail_over
    else:
        site = request.getfixturevalue("watched")
        yield site, site.kill_primary if request.param == "kill" else site.fail_over


@pytest.mark.slow_variants
async def test_everything_follows_the_primary(moving, tiny):
    site, move = moving
    async with AsyncClient(site.url, model="tiny") as looped:
        site.client.embed("opens connections", timeout=PATIENCE_S)
        await looped.embed("opens connections", timeout=PATIENCE_S)
        move()
        primary = site.on(site.server)
        # Only a worker that has followed can answer this.
        primary.lpush("encoderq.tiny", b"junk")
        eventually(lambda: primary.delete(keys.DEAD))
        assert_vectors_of(tiny, "a", site.client.embed("a", timeout=PATIENCE_S).vectors)
        assert_vectors_of(tiny, "b", (await looped.embed("b", timeout=PATIENCE_S)).vectors)

    with connect(site.url) as site.redis:
        push(site, message(kwargs={"texts": "c"}, workflow={"chain": [NEXT_STEP]}))
        eventually(lambda: primary.rpop("celery"))
        with make_app(site.url) as app:
            eventually(lambda: app.control.ping(timeout=1, limit=1))
        name = f"revoked-{site.now_ms()}"
        assert site.celery("revoke", name).returncode == 0
        assert site.ask(id=name, texts="a")["status"] == "cancelled"
    assert site.workers[0].name in encoderq("status", "--redis", site.url).stdout
    assert "s3cr3t" not in site.workers[0].log.read_text()


def test_one_sentinel_is_enough_and_a_wrong_service_is_named(watched, tiny):
    dead_first = watched.url.replace("@", f"@127.0.0.1:{free_port()},")
    with Client(dead_first, model="tiny") as client:
        assert_vectors_of(tiny, "a", client.embed("a", timeout=PATIENCE_S).vectors)
    with pytest.raises(redis.RedisError, match="no service 'typo'"):
        Client(watched.url.replace("/main/", "/typo/")).models()
    with pytest.raises(redis.AuthenticationError, match="sentinel_password"):
        Client(watched.url + "?sentinel_password=wrong").models()


def test_a_request_that_a_replica_confirmed_survives_its_primary(tmp_path, tiny):
    with OneAddressSite(tmp_path, tiny) as site:
        client = site.enter_context(Client(site.url, model="tiny", wait_replicas=1))
        handles = [client.submit("embed", texts=str(number)) for number in range(50)]
        handles[0].cancel()
        site.server.stop(signal.SIGKILL)
        site.on(site.replica).replicaof("NO", "ONE")
        site.proxy.target = ("127.0.0.1", site.replica.port)
        site.start_worker()
        with pytest.raises(Cancelled):
            handles[0].get(PATIENCE_S)
        vectors = [handle.get(PATIENCE_S).vectors[0] for handle in handles[1:]]
    assert_vectors_of(tiny, map(str, range(1, 50)), vectors)


@pytest.mark.slow
def test_a_request_that_no_replica_confirms_is_not_accepted(site):
    client = Client(site.url, model="tiny", wait_replicas=1, reconnect_s=0)
    with pytest.raises(NotReplicated, match="0 replica"):
        client.submit("embed", texts="a")
    with pytest.raises(TimeoutError, match="wait_replicas is 1"):
        client.embed("a", timeout=0.1)
    # Each was queued once, and is cancelled.
    assert site.redis.xlen(site.stream()) == site.redis.xlen(keys.CANCELS) == 2


@pytest.mark.slow
def test_a_replica_is_refused_by_name_but_shows_its_status(tmp_path, tiny):
    with OneAddressSite(tmp_path, tiny) as site:
        url = site.replica.url
        assert "is a replica" in encoderq("worker", "--model", tiny, "--redis", url).stderr
        with pytest.raises(redis.ConnectionError, match="is a replica"):
            Client(url, model="tiny", reconnect_s=0).embed("a")
        assert encoderq("status", "--redis", url).returncode == 0


@pytest.fixture
def ahead_ms(site):
    """Entries with this time stand for those of a server whose clock is 300 s ahead."""
    return int(site.now_ms()) + 300_000


def test_cancels_work_after_redis_starts_empty_with_its_clock_behind(site, ahead_ms):
    site.start_worker()
    site.redis.xadd(keys.CANCELS, {"job": "night"}, id=f"{ahead_ms}-0")
    site.wait_until_heard()
    site.restart_redis()
    site.cancel(id="victim")
    assert site.ask(id="victim", texts="a")["status"] == "cancelled"
    assert site.ask(job="night", texts="a")["status"] == "ok"


@pytest.mark.slow
def test_a_worker_remembers_the_cancels_that_redis_has_lost(site):
    site.start_worker()
    site.cancel(id="victim")
    site.wait_until_heard()
    site.restart_redis()
    site.cancel(id="other")
    assert site.ask(id="victim", texts="a")["status"] == "cancelled"


def test_an_entrys_id_that_is_given_out_again_does_not_get_the_old_answer(site, tiny, ahead_ms):
    def send(text):
        request = msgpack.packb({"id": text, "task": "embed", "texts": text})
        site.redis.xadd(site.stream(), {"request": request}, id=f"{ahead_ms}-0")

    site.start_worker("--lease-s", 600, faulty=True)
    send("hold")
    site.wait_until_launched("hold")
    site.restart_redis()
    send("other")
    site.wait_until_heard()
    site.release()
    assert_vectors_of(tiny, ["other"], vectors_in(site.only_reply("other")))


@pytest.mark.slow
def test_a_worker_that_only_reconnects_loses_nothing_and_is_no_suspect(site):
    workers = [site.start_worker(faulty=True) for _ in range(2)]
    held = site.send(texts="hold")
    site.wait_until_launched("hold")
    for _ in range(3):
        for kind in ("normal", "pubsub"):
            site.redis.client_kill_filter(_type=kind)
        site.let_pass(1500)
    (lease,) = site.redis.xpending_range(site.stream(), keys.GROUP, "-", "+", 9)
    assert lease["times_delivered"] == 1
    site.release()
    assert site.only_reply(held)["status"] == "ok"
    assert site.launched() == ["hold"]
    assert not any("died" in line["event"] for worker in workers for line in log_of(worker))


@pytest.mark.slow
def test_a_worker_that_was_cut_off_and_comes_back_counts_as_no_death(site):
    def lease():
        return site.redis.xpending_range(site.stream(), keys.GROUP, "-", "+", 9)[0]

    first = site.start_worker("--lease-s", 2, faulty=True)
    site.send(texts="hold")
    site.wait_until_launched("hold")
    with frozen(first):
        second = site.start_worker("--lease-s", 2, faulty=True)
        eventually(lambda: lease()["times_delivered"] == 2)
    eventually(lambda: lease()["times_delivered"] == 1)
    assert lease()["consumer"].startswith(second.name.encode())
    site.redis.rpush("test:release", 1, 1)
    site.wait_until_drained()
