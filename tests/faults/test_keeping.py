"""What encoderq keeps is bounded, or expires."""

import msgpack
import pytest

from encoderq import keys
from encoderq_worker.queue.holdings import Holdings
from encoderq_worker.queue.janitor import CANCELS_KEPT_MS, Janitor
from encoderq_worker.queue.link import Link
from tests.support.celery_side import message, push, state
from tests.support.site import encoderq, eventually


@pytest.fixture
def sweep(site):
    link, holdings = Link(site.url), Holdings()
    with link.redis:
        yield holdings, Janitor(link, holdings, [site.model]).sweep


def test_only_keys_that_are_one_for_each_model_last_for_ever(site):
    site.start_worker()
    site.client.submit("embed", texts="never read", job="j")
    site.send(texts="never read")
    site.send_bytes(b"junk")
    push(site, message("task", {"texts": "a"}))
    site.wait_until_drained()
    site.client.cancel_job("j")

    lasting = {key.decode() for key in site.redis.keys() if site.redis.ttl(key) == -1}  # noqa: SIM118
    streams = {stream for lane in keys.LANES for stream in keys.streams(site.model, lane)}
    ours = {key for key in lasting if not key.startswith("_kombu")}
    assert ours == streams | {keys.MODELS, keys.WEIGHTS, keys.CANCELS, "encoderq:marks"}
    assert not any(map(site.redis.xlen, streams))


def test_the_dead_stream_is_capped(served):
    writes = served.redis.pipeline()
    for _ in range(1100):
        writes.xadd(served.stream(), {"request": b"junk"})
    writes.execute()
    served.wait_until_drained()
    assert served.redis.xlen(keys.DEAD) == 1000


def test_old_cancels_go_unless_an_older_request_is_queued_for_any_model(site, sweep):
    holdings, sweep = sweep
    old_ms = int(site.now_ms()) - CANCELS_KEPT_MS - 60_000
    other = "encoderq:requests:other:bulk"
    site.redis.xadd(other, {"request": b""}, id=f"{old_ms + 1}-0")
    for name, at_ms in [("before", old_ms), ("after", old_ms + 2), ("new", int(site.now_ms()))]:
        site.redis.xadd(keys.CANCELS, {"id": name}, id=f"{at_ms}-0")
        holdings.hear([("id", name, at_ms)])

    def kept():
        stored = [fields[b"id"].decode() for _, fields in site.redis.xrevrange(keys.CANCELS)]
        assert holdings.cancelled_ids(9) == stored
        return stored

    sweep()
    assert kept() == ["new", "after"]
    site.redis.delete(other)
    sweep()
    assert kept() == ["new"]


def test_dead_consumers_go_unless_they_hold_a_request(site, sweep):
    site.redis.xgroup_create(site.stream(), keys.GROUP, mkstream=True)
    site.redis.xgroup_createconsumer(site.stream(), keys.GROUP, "empty")
    site.send(texts="a")
    site.redis.xreadgroup(keys.GROUP, "holder", {site.stream(): ">"})
    sweep[1](silent_s=0)
    assert [c["name"] for c in site.redis.xinfo_consumers(site.stream(), keys.GROUP)] == [b"holder"]


def test_a_backlog_stays_in_redis(served):
    served.send(texts="hold")
    served.wait_until_launched("hold")
    served.send_many(2000, texts="a" * 60, reply_to="backlog")
    eventually(lambda: served.depth().held > 1)
    served.let_pass(500)
    assert served.depth().held < 100
    served.release()
    eventually(lambda: served.redis.llen("encoderq:replies:backlog") == 2000)


def test_an_expired_backlog_is_shed_without_tokenising(site):
    site.send_many(3000, texts="expired", allotted_ms=1, reply_to="shed")
    push(site, message("task", {"texts": "expired"}, headers={"expires": "2001-01-01T00:00:00"}))
    site.start_worker(faulty=True)
    site.ask(texts="fresh")
    site.wait_until_drained()
    replies = site.redis.lrange("encoderq:replies:shed", 0, -1)
    assert [msgpack.unpackb(reply)["status"] for reply in replies] == ["timed_out"] * 3000
    assert state(site, "task")["status"] == "REVOKED"
    assert site.redis.smembers("test:tokenised") & {b"expired", b"fresh"} == {b"fresh"}


def test_drop_removes_all_of_a_name_that_is_not_served(served):
    def drop(name):
        return encoderq("drop", name, "--yes", "--redis", served.url)

    served.client.submit("embed", texts="a", model="typo")
    served.redis.lpush("encoderq.typo", "a message")
    assert drop("typo").stdout == "Dropped typo, with 2 request(s).\n"
    assert served.redis.keys("encoderq:*:typo*") == served.redis.keys("encoderq.typo*") == []
    assert "no queue for typo" in drop("typo").stderr
    assert "a live worker serves tiny" in drop("tiny").stderr
