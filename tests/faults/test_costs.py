"""What must not cost more as queues, cancels and distance grow. benchmarks/faults.py times it."""

import hashlib
import json
import signal
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from celery import chord
from hypothesis import given
from hypothesis import strategies as st

from encoderq import keys
from encoderq_ops.processes import free_port
from encoderq_worker.frontend import cancel_set
from tests.support.celery_side import Theirs, message, push, state
from tests.support.proxy import Proxy
from tests.support.site import PATIENCE_S, eventually, frozen, http_get

FILL_CANCELS = "for i = 1, ARGV[1] do redis.call('XADD', KEYS[1], '*', 'id', redis.sha1hex(i)) end"


def tomorrow():
    return (datetime.now(UTC) + timedelta(days=1)).isoformat()


def test_a_jobs_cancel_wakes_only_its_own_delayed_tasks(site):
    site.start_worker()
    jobs = {f"task {number}": "ours" if number < 3 else "kept" for number in range(300)}
    headers = {"eta": tomorrow()}
    push(
        site, *(message(name, {"texts": "a", "job": jobs[name]}, headers=headers) for name in jobs)
    )
    eventually(lambda: site.depth().delayed == 300)
    before = site.requests_ever()
    for job in ("unrelated", "ours"):
        site.client.cancel_job(job)
    assert [state(site, f"task {number}")["status"] for number in range(3)] == ["REVOKED"] * 3
    assert (site.requests_ever() - before, site.depth().delayed) == (3, 297)


@pytest.mark.slow
def test_a_task_that_version_0_1_delayed_is_revoked_with_its_job(site):
    stream, sent_ms = keys.envelopes("tiny", "live"), int(site.now_ms())
    task = message("task", {"texts": "a", "job": "night"}, headers={"eta": tomorrow()})
    site.redis.hset(f"{stream}:delayed", "task", json.dumps(task))
    site.redis.zadd(f"{stream}:due", {"task": sent_ms + 86_400_000})
    site.redis.zadd(f"{stream}:sent", {"task": sent_ms})
    site.start_worker()
    site.client.cancel_job("night")
    assert state(site, "task")["status"] == "REVOKED"


@pytest.mark.slow
def test_many_stored_cancels_take_little_memory_and_are_heard_before_ready(site):
    def resident(worker):
        return psutil.Process(worker.process.pid).memory_info().rss

    bare = site.start_worker()
    site.ask(texts="a")
    before = resident(bare)
    bare.stop()
    site.redis.eval(FILL_CANCELS, 1, keys.CANCELS, 300_000)
    site.cancel(id="last")
    site.redis.config_resetstat()
    port = free_port()
    worker = site.start_worker("--metrics-port", port)
    eventually(lambda: http_get(port, "/ready")[0] == 200)
    # Each cancel is over 40 bytes.
    assert site.redis.info("stats")["total_net_output_bytes"] > 300_000 * 40
    for name in (hashlib.sha1(b"7").hexdigest(), "last"):
        assert site.ask(id=name, texts="a")["status"] == "cancelled"
    assert site.ask(texts="a")["status"] == "ok"
    assert resident(worker) - before < 30 << 20


@given(st.lists(st.lists(st.tuples(st.sampled_from(["id", "job"]), st.text("abc", max_size=2)))))
def test_the_compact_set_remembers_what_a_dict_would(batches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cancel_set, "_MOST_RECENT", 3)
        compact, plain = cancel_set.CancelSet(), {}
        for at_ms, labels in enumerate(batches, 1):
            compact.add((*label, at_ms) for label in labels)
            plain |= dict.fromkeys(labels, at_ms)
    asked = [*plain, ("id", "never")]
    assert compact.latest(asked) == [*plain.values(), -1]
    compact.forget_before(3)
    assert compact.latest(asked) == [at if at >= 3 else -1 for at in (*plain.values(), -1)]


@pytest.mark.parametrize("kind", ["chains", "one chord", "many chords"])
@pytest.mark.slow_variants
def test_workflows_share_their_round_trips(site, kind):
    with Proxy(site.server.port, round_trip_s=0.02) as proxy, Theirs(site) as theirs:
        worker = site.start_worker("--redis", proxy.url)
        last = theirs.task("echo")
        with frozen(worker):
            if kind == "chains":
                sent = [(theirs.embed("a") | last.clone()).delay() for _ in range(200)]
            elif kind == "one chord":
                sent = [chord([theirs.embed("a") for _ in range(200)], last).delay()]
            else:
                sent = [chord([theirs.embed("a")], last.clone()).delay() for _ in range(200)]
            proxy.sent.clear()
        site.wait_until_drained()
        bodies = [json.loads(each)["headers"]["id"] for each in site.redis.lrange("celery", 0, -1)]
        assert sorted(bodies) == sorted(each.id for each in sent)
        marks = (b"theirs.echo", b"celery-taskset-meta")
        assert sum(any(mark in data for mark in marks) for data in proxy.sent) < 100
        worker.stop()


@pytest.mark.slow
def test_a_killed_worker_is_taken_over_before_its_lease_ends(site):
    """Both are users with the documented ACL."""
    rules = ["on", ">pw", "~*", "&*", "+@all", "-@dangerous", "+info"]
    site.redis.execute_command("ACL", "SETUSER", "worker", *rules)
    flags = ("--lease-s", 10 * PATIENCE_S, "--redis", site.url.replace("//", "//worker:pw@"))
    first = site.start_worker(*flags, faulty=True)
    held = site.send(texts="hold")
    site.wait_until_launched("hold")
    site.start_worker(*flags)
    first.stop(signal.SIGKILL)
    assert site.only_reply(held)["status"] == "ok"


@pytest.mark.slow
def test_a_worker_of_version_0_1_keeps_its_requests_for_its_whole_lease(site):
    site.redis.xgroup_create(site.stream(), keys.GROUP, mkstream=True)
    site.send(texts="a")
    site.redis.xreadgroup(keys.GROUP, "encoderq-1@host:0123abcd", {site.stream(): ">"})
    site.start_worker("--lease-s", 600)
    site.wait_until_heard()
    site.let_pass(2000)
    assert site.depth().held == 1
