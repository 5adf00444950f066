"""Cancels and allotted time, with a real worker whose engine can be held in mid-batch."""

import uuid

import pytest

from tests.support.models import assert_vectors_of
from tests.support.site import encoderq, frozen, vectors_in

ALLOTTED_MS = 1500
# With its special tokens this fills one of the shared worker's batches.
FULL = "a" * 62


def queued(site, send, end):
    with frozen(site.workers[0]):
        victim, mate = send(["victim"]), site.send(texts="mate")
        end(victim)
    return victim, mate


def buffered(site, send, end):
    site.send(texts="hold")
    site.wait_until_launched("hold")
    # This one takes the other slot, if the executor has not yet begun to wait.
    site.send(texts=FULL)
    victim, mate = send(["victim"]), site.send(texts="mate")
    site.wait_until_heard()
    end(victim)
    return victim, mate


def in_flight(site, send, end):
    with frozen(site.workers[0]):
        victim, mate = send(["hold"]), site.send(texts="mate")
    site.wait_until_launched("hold")
    end(victim)
    return victim, mate


def half_done(site, send, end):
    victim = send([FULL] * 3 + ["hold " + FULL] + [FULL] * 3 + ["victim"])
    site.wait_until_launched("hold " + FULL[1:])
    mate = site.send(texts="mate")
    end(victim)
    return victim, mate


def run_and_check(site, stage, status, end, **fields):
    victim, mate = stage(site, lambda texts: site.send(texts=texts, **fields), end)
    site.wait_until_heard()
    site.release()
    reply = site.only_reply(victim)
    assert (reply["status"], reply["error"]["code"]) == (status, status)
    assert "result" not in reply
    assert "victim" not in site.launched()
    assert_vectors_of(site.model_folder, ["mate"], vectors_in(site.reply(mate)))


STAGES = [queued, buffered, in_flight, half_done]


@pytest.mark.parametrize("stage", STAGES)
def test_cancel(served, stage):
    run_and_check(served, stage, "cancelled", lambda victim: served.cancel(id=victim))


@pytest.mark.parametrize("stage", STAGES)
def test_allotted_time(served, stage):
    def end(_):
        served.let_pass(ALLOTTED_MS + 5)

    run_and_check(served, stage, "timed_out", end, allotted_ms=ALLOTTED_MS)


@pytest.mark.parametrize("stage", [buffered, in_flight])
@pytest.mark.parametrize("command", [["revoke"], ["terminate", "SIGKILL"]], ids=lambda c: c[0])
@pytest.mark.slow_variants
def test_celery_control(served, stage, command):
    def end(victim):
        assert "flagged as revoked" in served.celery("control", "-t", 3, *command, victim).stdout

    run_and_check(served, stage, "cancelled", end)


def test_a_job_is_cancelled_whole_and_its_name_can_be_used_again(served):
    job = uuid.uuid4().hex
    run_and_check(served, half_done, "cancelled", lambda _: served.client.cancel_job(job), job=job)
    assert served.ask(texts="a", job=job)["status"] == "ok"


def test_cancelling_a_finished_request_does_nothing(served):
    name = served.send(texts="a")
    served.wait_until_drained()
    served.cancel(id=name)
    served.wait_until_heard()
    assert served.only_reply(name)["status"] == "ok"


def test_what_ended_while_no_worker_was_up_never_runs(site):
    by_id, by_job = site.send(texts="victim"), site.send(texts="victim", job="night", lane="bulk")
    late, kept = site.send(texts="victim", allotted_ms=1), site.send(texts="kept")
    assert encoderq("cancel", by_id, "--job", "night", "--redis", site.url).returncode == 0
    site.cancel(nonsense=b"\xff")

    site.start_worker(faulty=True)

    statuses = [site.only_reply(name)["status"] for name in (by_id, by_job, late, kept)]
    assert statuses == ["cancelled", "cancelled", "timed_out", "ok"]
    assert site.launched() == ["kept"]
