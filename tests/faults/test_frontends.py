"""A worker of several processes, when one of them is killed, hangs or is told to stop."""

import os
import signal

import pytest

from encoderq import keys
from encoderq.presence import live_workers
from encoderq_worker.core.process import default_frontends
from encoderq_worker.core.threads import EXIT_BROKEN
from tests.support.models import assert_vectors_of
from tests.support.site import (
    PATIENCE_S,
    eventually,
    log_of,
    processes_of,
    survivors,
    vectors_in,
)


def start(site, *flags):
    """Gives the worker, and its processes: engine, fork server, live and bulk front end."""
    worker = site.start_worker("--frontends", 2, *flags, faulty=True)
    processes = processes_of(worker)
    return worker, [*processes[:2], *sorted(processes[2:], key=lambda each: each.pid)]


def hold(site):
    request = site.send(texts="hold")
    site.wait_until_launched("hold")
    return request


def assert_answered(site, request):
    assert_vectors_of(site.model_folder, ["hold"], vectors_in(site.only_reply(request)))


def events_of(worker):
    return [line["event"] for line in log_of(worker)]


@pytest.mark.parametrize(("cores", "frontends"), [(1, 0), (3, 0), (4, 2), (8, 4), (16, 8), (96, 8)])
def test_the_default_number_follows_the_cores(cores, frontends):
    assert default_frontends(cores) == frontends


def test_a_killed_front_end_is_replaced_and_its_requests_are_answered_once(site):
    worker, (_, _, live, _) = start(site, "--lease-s", 600)

    def answered():
        return live_workers(site.redis)[worker.name]["reports"][site.model]["outcomes"]["ok"]

    site.ask(texts="before")
    eventually(lambda: answered() == 1)
    request = hold(site)
    live.kill()
    eventually(lambda: "a front end starts again" in events_of(worker))
    site.release()
    site.release()
    assert_answered(site, request)
    eventually(lambda: answered() == 2)
    processes = processes_of(worker)
    assert len(processes) == 4
    (ended,) = eventually(lambda: [x for x in log_of(worker) if x.get("pid") == live.pid])
    assert ended["status"] == -signal.SIGKILL

    # As a service manager stops a service.
    request = hold(site)
    for process in processes:
        process.terminate()
    eventually(lambda: "stopping" in events_of(worker))
    site.release()
    assert worker.process.wait(PATIENCE_S) == 0
    assert_answered(site, request)
    assert not any(process.is_running() for process in processes)


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "status"), [(0, -signal.SIGKILL), (1, EXIT_BROKEN)])
def test_the_engines_or_the_fork_servers_end_leaves_nothing_behind(site, victim, status):
    worker, processes = start(site, "--lease-s", 600)
    request = hold(site)
    assert not [x for each in processes for x in each.memory_maps() if "/dev/shm" in x.path]
    if not victim:
        processes[3].suspend()
    processes[victim].kill()
    assert worker.process.wait(PATIENCE_S) == status
    assert survivors(processes) == []
    site.start_worker("--lease-s", 600)
    assert_answered(site, request)


@pytest.mark.slow
def test_live_work_goes_on_beside_a_hung_bulk_front_end_which_is_then_replaced(site):
    worker, (*_, bulk) = start(site, "--lease-s", 3, "--max-num-tokens", 64)
    # Its outputs are more than a socket takes.
    request = site.send("bulk", task="encode", texts=["hold", *["a " * 60] * 1000])
    site.wait_until_launched("hold")
    bulk.suspend()
    site.release()
    assert site.ask(texts="live")["status"] == "ok"
    assert survivors([bulk]) == []
    site.release()
    assert site.only_reply(request)["status"] == "ok"
    assert "a front end has hung, and is killed" in events_of(worker)


@pytest.mark.slow
def test_front_ends_leave_a_frozen_engine_and_are_replaced_when_it_goes_on(site):
    worker, (engine, *_) = start(site, "--lease-s", 3)
    request = hold(site)
    engine.suspend()
    other = site.start_worker()
    assert_answered(site, request)
    other.stop()
    site.release()
    engine.resume()
    assert site.ask(texts="again")["status"] == "ok"
    assert worker.process.poll() is None


@pytest.mark.slow
def test_a_request_that_kills_front_ends_is_dead_lettered_and_the_worker_lives(site):
    killer, mates = site.send(texts="segfault"), [site.send(texts=text) for text in "abc"]
    worker = site.start_worker("--frontends", 4, faulty=True)
    assert site.reply(killer)["error"]["code"] == "worker_lost"
    for text, mate in zip("abc", mates, strict=True):
        assert_vectors_of(site.model_folder, [text], vectors_in(site.only_reply(mate)))
    eventually(lambda: events_of(worker).count("a front end has ended") == 4)
    assert (worker.process.poll(), site.redis.xlen("encoderq:dead")) == (None, 1)


@pytest.mark.slow
def test_a_suspect_waits_for_what_other_front_ends_hold(site):
    worker, _ = start(site)
    request, stream = hold(site), site.stream("bulk")
    with site.redis.pipeline() as together:
        together.xadd(stream, {"request": b"\x83\xa2id\xa1s\xa4task\xa5embed\xa5texts\xa1s"}, "1-1")
        together.xreadgroup(keys.GROUP, "dead", {stream: ">"})
        together.xclaim(stream, keys.GROUP, "dead", 0, ["1-1"], time=1, retrycount=2)
        together.execute()
    eventually(lambda: sum("try it alone" in event for event in events_of(worker)) == 2)
    assert not site.redis.sismember("test:tokenised", "s")
    site.release()
    assert site.reply("s")["status"] == "ok"
    assert_answered(site, request)


@pytest.mark.slow
def test_on_the_cpu_a_worker_is_one_process_unless_it_is_told_otherwise(site, monkeypatch):
    monkeypatch.delenv("ENCODERQ_FRONTENDS", raising=False)
    (chosen,) = [x for x in log_of(site.start_worker("--backend", "cpu")) if "frontends" in x]
    assert 0 == chosen["frontends"] < chosen["cores"] <= len(os.sched_getaffinity(0))
    assert len(processes_of(site.workers[0])) == 1


@pytest.mark.slow
def test_a_standby_answers_while_the_first_live_front_end_is_frozen(site):
    worker = site.start_worker("--frontends", 4, "--lease-s", 600)
    first = min(processes_of(worker)[2:], key=lambda each: each.pid)
    for _ in range(30):
        site.ask(texts="light")
    first.suspend()
    try:
        # Its read that was blocking may still get one of them.
        requests = [site.send(texts="light") for _ in range(3)]
        eventually(lambda: sum(site.redis.exists(keys.REPLIES + each) for each in requests) >= 2)
    finally:
        first.resume()
    assert [site.only_reply(each)["status"] for each in requests] == ["ok"] * 3
