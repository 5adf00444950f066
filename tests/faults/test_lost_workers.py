import json
import signal

import pytest

from encoderq import keys
from encoderq.presence import live_workers
from encoderq_worker.core.threads import EXIT_BROKEN
from tests.support.celery_side import message, push, state
from tests.support.models import assert_vectors_of
from tests.support.site import PATIENCE_S, encoderq, eventually, log_of, vectors_in

QUICK = ("--lease-s", 2, "--max-num-tokens", 64)


def hold_through_both_protocols(site, worker_flags=QUICK):
    worker = site.start_worker(*worker_flags, faulty=True)
    plain = site.send(texts="hold")
    site.wait_until_launched("hold")
    push(site, message("task", {"texts": "behind"}))
    eventually(lambda: site.depth().held == 2)
    return worker, plain


def assert_both_answered(site, plain):
    assert_vectors_of(site.model_folder, ["hold"], vectors_in(site.only_reply(plain)))
    assert_vectors_of(site.model_folder, ["behind"], state(site, "task")["result"]["vectors"])


@pytest.mark.slow
def test_a_killed_workers_requests_are_taken_over(site):
    worker, plain = hold_through_both_protocols(site)
    worker.stop(signal.SIGKILL)
    site.start_worker(*QUICK)
    assert_both_answered(site, plain)
    eventually(lambda: worker.name not in live_workers(site.redis))


@pytest.mark.slow
def test_a_worker_that_comes_back_from_a_freeze_gives_no_second_answer(site):
    worker, plain = hold_through_both_protocols(site)
    worker.process.send_signal(signal.SIGSTOP)
    other = site.start_worker(*QUICK)
    site.wait_until_drained()
    other.stop()
    site.release()
    worker.process.send_signal(signal.SIGCONT)
    assert site.ask(texts="still alive")["status"] == "ok"
    assert_both_answered(site, plain)


@pytest.mark.slow
def test_a_batch_that_outlasts_the_lease_runs_once(site):
    for _ in range(2):
        site.start_worker(*QUICK, faulty=True)
    held = site.send(texts="hold")
    site.wait_until_launched("hold")
    site.let_pass(5000)
    site.release()
    assert site.only_reply(held)["status"] == "ok"
    assert site.launched() == ["hold"]


def test_sigterm_finishes_what_is_held_and_claims_no_more(site):
    worker, plain = hold_through_both_protocols(site, ("--drain-s", PATIENCE_S))
    worker.process.terminate()
    eventually(lambda: not site.is_claiming())
    late = site.send(texts="late")
    site.release()
    assert worker.process.wait(PATIENCE_S) == 0
    assert site.reply(plain)["status"] == "ok"
    assert state(site, "task")["status"] == "SUCCESS"
    assert not site.redis.exists(f"encoderq:replies:{late}")
    assert (site.depth().waiting, site.depth().held, live_workers(site.redis)) == (1, 0, {})


@pytest.mark.slow
def test_sigterm_hands_back_what_it_cannot_finish(site):
    # Only a hand-back can free these within the test's patience.
    long_lease = ("--lease-s", 600)
    worker, plain = hold_through_both_protocols(site, (*long_lease, "--drain-s", 0))
    assert worker.stop() == 0
    site.start_worker(*long_lease)
    assert_both_answered(site, plain)


@pytest.mark.parametrize(("word", "why"), [("hold", "has hung"), ("lost", "engine failed")])
@pytest.mark.slow_variants
def test_a_hung_or_lost_engine_ends_the_worker_and_its_work_is_taken_over(site, word, why):
    worker = site.start_worker(*QUICK, "--engine-timeout-s", 3, faulty=True)
    request = site.send(texts=word)
    assert worker.process.wait(PATIENCE_S) == EXIT_BROKEN
    assert why in log_of(worker)[-1]["event"]
    site.start_worker(*QUICK)
    assert_vectors_of(site.model_folder, [word], vectors_in(site.only_reply(request)))


@pytest.mark.parametrize("frontends", [4, 0])
@pytest.mark.slow_variants
def test_a_request_that_kills_workers_is_dead_lettered_and_can_be_replayed(site, frontends):
    def dead(*arguments):
        return encoderq("dead", *arguments, "--redis", site.url)

    killer, mates = site.send(texts="crash"), [site.send(texts=text) for text in "abc"]
    push(site, message("task", {"texts": "d"}))
    mates += [site.send("bulk", texts="e")]
    while not site.redis.exists(f"encoderq:replies:{killer}"):
        assert len(site.workers) < 5
        worker = site.new_worker("--lease-s", 1, "--frontends", frontends, faulty=True)
        worker.start()
        site.callback(worker.stop)
        eventually(lambda w=worker: w.process.poll() or site.redis.exists("encoderq:dead"))

    assert site.only_reply(killer)["error"]["code"] == "worker_lost"
    for text, mate in zip("abce", mates, strict=True):
        assert_vectors_of(site.model_folder, [text], vectors_in(site.only_reply(mate)))
    assert state(site, "task")["status"] == "SUCCESS"

    site.send_bytes(b"junk")
    eventually(lambda: site.redis.xlen("encoderq:dead") == 2)
    listed = [json.loads(line) for line in dead("list", "--json").stdout.splitlines()]
    assert ["workers were lost" in entry["why"] for entry in listed] == [True, False]
    assert "crash" not in dead("list").stdout

    worker.stop()
    site.start_worker()
    assert dead("replay", listed[0]["entry"]).stdout == "Replayed 1.\n"
    assert site.only_reply(killer)["status"] == "ok"
    assert "is not in the dead stream" in dead("replay", listed[0]["entry"]).stderr
    assert dead("purge").returncode == 2
    assert dead("purge", "--all").stdout == "Purged 1.\n"
    assert dead("list").stdout == "None.\n"


@pytest.mark.slow
def test_a_suspect_that_runs_long_does_not_keep_live_requests_out(site):
    site.redis.xgroup_create(site.stream("bulk"), keys.GROUP, mkstream=True)
    suspect = site.send("bulk", texts=["a " * 30] * 300 + ["hold"])
    ((_, ((entry, _),)),) = site.redis.xreadgroup(keys.GROUP, "dead", {site.stream("bulk"): ">"})
    site.redis.xclaim(site.stream("bulk"), keys.GROUP, "dead", 0, [entry], time=1, retrycount=2)
    worker = site.start_worker(faulty=True)
    site.wait_until_launched("hold")
    # The engine is held, so this one is answered only because it is invalid.
    site.wait_until_heard()
    site.release()
    assert site.only_reply(suspect)["status"] == "ok"
    assert any("try it alone" in line["event"] for line in log_of(worker))


def test_a_worker_that_is_stopped_in_mid_request_logs_only_json_and_no_error(site):
    worker = site.start_worker("--max-num-tokens", 64, "--drain-s", 0)
    site.send(texts=["a " * 60] * 8000)
    eventually(lambda: site.depth().held)
    assert worker.stop() == 0
    assert len(log_of(worker)) == len(worker.log.read_text().splitlines())
    assert "error" not in {line["level"] for line in log_of(worker)}
