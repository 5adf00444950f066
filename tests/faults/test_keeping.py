"""What encoderq keeps is bounded, or expires."""

import msgpack
import pytest
from celery import chord

from encoderq import keys
from encoderq_worker.broker.connection import Broker
from encoderq_worker.broker.streams import Origin
from encoderq_worker.frontend.in_flight import InFlightRequests
from encoderq_worker.frontend.maintenance import CANCELS_KEPT_MS, Maintenance
from encoderq_worker.frontend.protocols.celery.envelope import stamp_labels
from encoderq_worker.frontend.protocols.celery.protocol import cancel_labels
from encoderq_worker.frontend.request import Request
from tests.support.celery_side import Theirs, message, push, state
from tests.support.site import encoderq, eventually


@pytest.fixture
def sweep(site):
    broker, in_flight = Broker(site.url), InFlightRequests()
    with broker.redis:
        yield (
            in_flight,
            Maintenance(broker, in_flight, [site.model], cancel_labels, lambda: None).sweep,
        )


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


def stored_cancels(site):
    entries = site.redis.xrange(keys.CANCELS)
    return [value.decode() for _, fields in entries for value in fields.values()]


def is_remembered(in_flight, name):
    return bool(in_flight.cancelled([Request(Origin("", ""), "tiny", "live", 0, 0, id=name)]))


def test_old_cancels_go_from_redis_and_from_the_worker(site, sweep):
    in_flight, sweep = sweep
    now_ms = int(site.now_ms())
    site.send(texts="a request that is not stale")
    for name, at_ms in [("old", now_ms - CANCELS_KEPT_MS - 60_000), ("new", now_ms)]:
        site.redis.xadd(keys.CANCELS, {"id": name}, id=f"{at_ms}-0")
        in_flight.record([("id", name, at_ms)])
    sweep()
    assert stored_cancels(site) == ["new"]
    assert [is_remembered(in_flight, name) for name in ("old", "new")] == [False, True]


def test_a_forgotten_queue_keeps_only_its_own_cancels_and_what_they_cover_never_runs(site, sweep):
    old_ms = int(site.now_ms()) - 3 * CANCELS_KEPT_MS
    plain = {"by id": {}, "first": {}, "in job": {"job": "night"}, "wanted": {"job": "day"}}
    for number, (name, fields) in enumerate(plain.items()):
        request = msgpack.packb({"id": name, "task": "embed", "texts": name, **fields})
        site.redis.xadd(site.stream("bulk"), {"request": request}, id=f"{old_ms}-{number}")
    push(
        site,
        message("task by id", {"texts": "a"}),
        message("task in job", {"texts": "a", "job": "tasks"}),
        message("stamped", {"texts": "a"}, headers={"stamps": {"run": 7}}),
        message("wanted task", {"texts": "a"}),
    )
    (stamp,) = stamp_labels("run", 7)
    needed = [("id", "by id"), ("job", "night"), ("id", "task by id"), ("job", "tasks")]
    needed += [("stamp", stamp)]
    others = [("id", f"other {number}") for number in range(3000)] + [("job", "other")]
    writes = site.redis.pipeline().xadd(keys.CANCELS, {"id": "first"}, id=f"{old_ms - 5}-0")
    for number, (field, value) in enumerate(others[:1500] + needed + others[1500:]):
        writes.xadd(keys.CANCELS, {field: value}, id=f"{old_ms + 1}-{number}")
    writes.xadd(keys.CANCELS, {"id": "new"}).execute()

    sweep[1]()
    assert stored_cancels(site) == ["first", *(value for _, value in needed), "new"]

    site.start_worker()
    statuses = [site.reply(name)["status"] for name in plain]
    assert statuses == ["cancelled", "cancelled", "cancelled", "ok"]
    tasks = ["task by id", "task in job", "stamped", "wanted task"]
    assert [state(site, name)["status"] for name in tasks] == ["REVOKED"] * 3 + ["SUCCESS"]
    site.wait_until_drained()
    sweep[1]()
    assert stored_cancels(site) == ["new"]


def test_a_forgotten_workflow_keeps_the_cancels_of_its_later_steps(site, sweep):
    with Theirs(site) as theirs:
        body = theirs.embed("b", job="late").set(task_id="body")
        last = theirs.embed("c")
        last.stamp(run=7)
        (theirs.embed("a") | chord([theirs.embed("a").set(task_id="member")], body) | last).delay()
    needed = [("id", "member"), ("id", "body"), ("job", "late"), ("stamp", *stamp_labels("run", 7))]
    old_ms = int(site.now_ms()) - 3 * CANCELS_KEPT_MS
    for number, (field, value) in enumerate([*needed, ("id", "other")]):
        site.redis.xadd(keys.CANCELS, {field: value}, id=f"{old_ms}-{number}")
    sweep[1]()
    assert stored_cancels(site) == [value for _, value in needed]


def test_dead_consumers_go_unless_they_hold_a_request(site, sweep):
    site.redis.xgroup_create(site.stream(), keys.GROUP, mkstream=True)
    site.redis.xgroup_createconsumer(site.stream(), keys.GROUP, "empty")
    site.send(texts="a")
    site.redis.xreadgroup(keys.GROUP, "holder", {site.stream(): ">"})
    sweep[1](silent_s=0)
    assert [c["name"] for c in site.redis.xinfo_consumers(site.stream(), keys.GROUP)] == [b"holder"]


@pytest.mark.slow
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

    served.client.submit("embed", texts="a", model="dropped")
    served.redis.lpush("encoderq.dropped", "a message")
    assert drop("dropped").stdout == "Dropped dropped, with 2 request(s).\n"
    assert served.redis.keys("encoderq:*:dropped*") == served.redis.keys("encoderq.dropped*") == []
    assert "no queue for dropped" in drop("dropped").stderr
    assert "a live worker serves tiny" in drop("tiny").stderr
