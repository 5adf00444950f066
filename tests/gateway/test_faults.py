"""Full queues, a Redis that is away, workers that die, and the gateway's own stop."""

import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from tests.support.gateway import LocalGateway, answer_on, start_gateway
from tests.support.models import assert_vectors_of
from tests.support.site import eventually, frozen, http_get


def test_a_full_queue_is_429_and_the_other_lane_goes_on(served):
    with LocalGateway(served, "--max-queued", 2) as gateway:
        with frozen(served.workers[0]):
            served.send_many(2, "bulk", texts="a", reply_to="unread")
            answer = gateway.post("/v1/embeddings", {"input": "a"}, lane="bulk")
            live = gateway.send("POST", "/v1/embeddings", {"input": "a"})
            eventually(lambda: served.redis.xlen(served.stream()))
        assert answer.error == (429, "queue_full", None)
        assert answer.headers["retry-after"] == "1"
        assert answer_on(live).ok


def test_without_redis_it_is_503_until_redis_is_back(site):
    gateway = start_gateway(site, "--reconnect-s", 0.1)
    assert gateway.get("/health").json["error"] == "no worker is alive"
    site.start_worker()
    assert gateway.post("/embed", {"inputs": "secret"}).ok
    site.server.stop()
    answer = gateway.post("/embed", {"inputs": "secret"})
    assert answer.error == gateway.get("/health").error == (503, "unavailable", None)
    assert str(site.server.port) not in answer.json["error"]
    site.server.start()
    eventually(lambda: gateway.post("/embed", {"inputs": "secret"}).status == 200)
    assert "cannot use Redis" in gateway.log.read_text()
    assert "secret" not in gateway.log.read_text()


@pytest.mark.slow
def test_no_caller_sees_a_killed_worker(site, tiny):
    doomed = site.start_worker("--max-num-tokens", 64, faulty=True)
    gateway, done = start_gateway(site), Event()

    def call(number):
        answers = {}
        while not done.is_set():
            text = f"{number} {len(answers)}"
            answers[text] = gateway.post("/tasks/embed", {"texts": text}).ok["result"]["vectors"][0]
        return answers

    with ThreadPoolExecutor(8) as pool:
        try:
            # So it surely dies with requests in its hands.
            held = gateway.send("POST", "/tasks/embed", {"texts": "hold"})
            site.wait_until_launched("hold")
            callers = [pool.submit(call, number) for number in range(8)]
            site.start_worker()
            doomed.stop(signal.SIGKILL)
            assert_vectors_of(tiny, ["hold"], answer_on(held).ok["result"]["vectors"])
        finally:
            done.set()
    for answers in (caller.result() for caller in callers):
        assert_vectors_of(tiny, answers, list(answers.values()))


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.slow_variants
def test_sigterm_drains(served, processes):
    with LocalGateway(served, "--processes", processes) as gateway:
        held = gateway.send("POST", "/embed", {"inputs": "hold"})
        served.wait_until_launched("hold")
        gateway.process.terminate()
        eventually(lambda: "Shutting down" in gateway.log.read_text())
        if processes == 1:
            eventually(lambda: http_get(gateway.port, "/health")[0] == 0)
        served.release()
        assert answer_on(held).ok
        assert gateway.process.wait() == 0


def test_what_outlasts_the_drain_is_503_and_is_withdrawn(served):
    with LocalGateway(served, "--drain-s", 1) as gateway, frozen(served.workers[0]):
        open_request = gateway.send("POST", "/embed", {"inputs": "a"})
        eventually(lambda: served.redis.xlen(served.stream()))
        assert gateway.stop() == 0
        assert answer_on(open_request).error == (503, "unavailable", None)
        assert not served.redis.xlen(served.stream())


def test_metrics_count_the_answers_of_all_processes(served):
    with LocalGateway(served, "--processes", 2) as gateway:
        eventually(lambda: gateway.log.read_text().count("startup complete") == 2)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: gateway.post("/embed", {"inputs": "a"}).ok, range(40)))
        line = b'encoderq_http_request_seconds_count{route="/embed",status="200"} 40.0'
        eventually(lambda: line in gateway.get("/metrics").body)
