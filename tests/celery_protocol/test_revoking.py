"""Revokes in all their forms, and what the other app notices of us."""

import json
import random
import signal
import uuid
from collections import defaultdict

import pytest
from celery.exceptions import TaskRevokedError

from encoderq.queues import depths
from tests.support.celery_side import Theirs, message, push, state, value
from tests.support.site import encoderq, eventually, run_module


def stored_cancels(site):
    return {item for _, fields in site.redis.xrange("encoderq:cancels") for item in fields.items()}


WAYS = {
    "revoke": lambda site, sent, label: sent.revoke(),
    "terminate": lambda site, sent, label: sent.revoke(terminate=True, signal="SIGKILL"),
    "stamp": lambda site, sent, label: site.theirs.app.control.revoke_by_stamped_headers(
        {"run": [label]}
    ),
    "stamp by command": lambda site, sent, label: site.celery(
        "control", "-t", 0.1, "revoke_by_stamped_headers", f"run={label}"
    ),
    "celery revoke": lambda site, sent, label: site.celery("revoke", sent.id),
    "celery revoke --job": lambda site, sent, label: site.celery("revoke", "--job", label),
    "encoderq cancel": lambda site, sent, label: encoderq("cancel", sent.id, "--redis", site.url),
    "job by XADD": lambda site, sent, label: site.cancel(job=label),
}


@pytest.mark.parametrize("stage", ["running", "delayed"])
@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_revoke(shared, theirs, way, stage):
    label, before = uuid.uuid4().hex, stored_cancels(shared)
    victim = theirs.embed("hold", job=label)
    victim.stamp(run=label)
    sent = victim.apply_async(countdown=3600 if stage == "delayed" else None)
    if stage == "running":
        shared.wait_until_launched("hold")
    else:
        eventually(lambda: depths(shared.redis, [shared.model])[shared.model, "live"].delayed)
    mate = theirs.embed("mate").delay()

    WAYS[way](shared, sent, label)
    eventually(lambda: stored_cancels(shared) - before)
    shared.wait_until_heard()
    shared.release()

    shared.wait_until_drained()
    with pytest.raises(TaskRevokedError):
        value(sent)
    assert value(mate)["tokens"] == [6]


def test_the_stamp_job_also_revokes_plain_requests(shared, theirs):
    job = uuid.uuid4().hex
    victim = shared.send(texts="hold", job=job)
    shared.wait_until_launched("hold")
    theirs.app.control.revoke_by_stamped_headers({"job": job})
    eventually(lambda: (b"job", job.encode()) in stored_cancels(shared))
    shared.wait_until_heard()
    shared.release()
    assert shared.only_reply(victim)["status"] == "cancelled"


@pytest.mark.slow
def test_a_revoke_outlives_the_worker_that_heard_it(site):
    first = site.start_worker()
    with Theirs(site) as theirs:
        by_id, by_stamp = theirs.embed("victim"), theirs.embed("victim")
        by_stamp.stamp(run=7)
        theirs.app.control.revoke(by_id.freeze().id, reply=True, limit=1, timeout=60)
        theirs.app.control.revoke_by_stamped_headers({"run": 7})
        eventually(lambda: len(stored_cancels(site)) == 2)
        first.stop(signal.SIGKILL)
        sent = [by_id.delay(), by_stamp.delay()]
        site.start_worker(faulty=True)
        assert [state(site, each.id)["status"] for each in sent] == ["REVOKED"] * 2
    assert site.launched() == []


def test_a_jobs_cancel_covers_what_was_sent_before_it_while_no_worker_ever_ran(site):
    def send(job, priority):
        return theirs.embed("a", job=job).apply_async(priority=priority, countdown=priority / 9).id

    with Theirs(site) as theirs:
        site.client.cancel_job("night")
        early = [send("night", priority) for priority in (0, 3, 6, 9)]
        others = [send("day", 0)]
        assert site.celery("revoke", "--job", "night").returncode == 0
        others += [send("night", priority) for priority in (0, 3, 6, 9)]
        early.append(send("noon", 0))
        site.client.cancel_job("noon")
        others.append(send("noon", 0))
    site.start_worker()
    assert {state(site, each)["status"] for each in early} == {"REVOKED"}
    assert {state(site, each)["status"] for each in others} == {"SUCCESS"}
    assert not site.redis.keys("encoderq:marks:*")


@pytest.mark.slow
def test_celery_revoke_works_with_their_app_and_names_what_is_wrong(shared):
    name = uuid.uuid4().hex
    assert run_module("celery", "-b", shared.url, "revoke", name).returncode == 0
    assert (b"id", name.encode()) in stored_cancels(shared)
    assert "give one or more ids" in shared.celery("revoke").stderr
    assert "not Redis" in run_module("celery", "-b", "memory://", "revoke", name).stderr


@pytest.mark.slow
def test_3000_revokes_racing_with_completion_write_one_final_state_each(site):
    site.start_worker()
    site.start_worker()
    announced = site.redis.pubsub(ignore_subscribe_messages=True)
    announced.psubscribe("celery-task-meta-*")
    chance, names = random.Random(3), [uuid.uuid4().hex for _ in range(3000)]
    with Theirs(site) as theirs:
        for first in range(0, len(names), 20):
            some = names[first : first + 20]
            steps = [
                lambda some=some: push(site, *(message(name, {"texts": name}) for name in some)),
                lambda some=some: theirs.app.control.revoke(some),
            ]
            for step in steps if chance.random() < 0.8 else reversed(steps):
                step()
                site.let_pass(chance.uniform(-10, 5))
    site.wait_until_drained()

    site.redis.publish("celery-task-meta-end", "{}")
    heard = defaultdict(list)
    while meta := json.loads(eventually(announced.get_message)["data"]):
        heard[meta["task_id"]].append(meta["status"])
    assert heard == {name: [state(site, name)["status"]] for name in names}
    assert {states[0] for states in heard.values()} == {"SUCCESS", "REVOKED"}


def test_their_tasks_revokes_and_log_are_undisturbed(shared, theirs):
    assert value(theirs.task("imports_encoderq").delay()) is False
    control = theirs.app.control
    replies = control.add_consumer("celery", reply=True, limit=2, timeout=60)
    assert "error" in {k: v for reply in replies for k, v in reply.items()}[shared.workers[0].name]

    revoked = theirs.task("note", "x", "test:notes").apply_async(countdown=1)
    control.revoke(revoked.id, reply=True, limit=2, timeout=60)
    kept = [theirs.task("echo", n).apply_async(countdown=1) for n in range(20)]
    assert [value(each) for each in kept] == list(range(20))
    assert state(shared, revoked.id)["status"] == "REVOKED"
    assert not shared.redis.exists("test:notes")

    log = shared.their_worker.log.read_text()
    assert "ContentDisallowed" not in log
    assert "pidbox" not in log
    assert "CRITICAL" not in log
