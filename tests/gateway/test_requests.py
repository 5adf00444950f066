"""Lanes, deadlines, hang-ups, and requests that are submitted now and fetched later."""

import pytest

from tests.support.gateway import LocalGateway, answer_on
from tests.support.models import assert_vectors_of
from tests.support.site import eventually, frozen


def private_keys(site):
    return {key for kind in ("sent", "replies") for key in site.redis.keys(f"encoderq:{kind}:*")}


@pytest.mark.parametrize(
    ("headers", "body", "lane"),
    [
        ({}, {}, "live"),
        ({"lane": "bulk"}, {}, "bulk"),
        ({}, {"priority": 1}, "bulk"),
        ({"lane": "live"}, {"priority": 1}, "live"),
    ],
)
def test_the_lane_is_chosen(gateway, served, headers, body, lane):
    with frozen(served.workers[0]):
        sent = gateway.send("POST", "/v1/embeddings", {"input": "a", **body}, **headers)
        eventually(lambda: served.redis.xlen(served.stream(lane)))
    assert answer_on(sent).ok


@pytest.mark.parametrize("headers", [{"lane": "fast"}, {"allotted_ms": 0}, {"allotted_ms": "1s"}])
def test_a_wrong_header_is_named(gateway, headers):
    answer = gateway.post("/embed", {"inputs": "a"}, **headers)
    assert answer.status == 400
    assert answer.json["error"].startswith("X-Encoderq-")


def test_a_deadline_is_504_and_the_request_never_runs(gateway, served):
    with LocalGateway(served, "--allotted-ms", 100) as hasty, frozen(served.workers[0]):
        late = (504, "timed_out", None)
        assert hasty.post("/embed", {"inputs": "late"}).error == late
        assert gateway.post("/embed", {"inputs": "late"}, allotted_ms=50).error == late
        served.wait_until_drained()
    assert gateway.post("/embed", {"inputs": "a"}).ok
    assert served.launched() == ["a"]


def test_callers_that_hang_up_cost_nothing_and_leave_nothing(gateway, served):
    before = private_keys(served), served.redis.xlen("encoderq:cancels")
    with frozen(served.workers[0]):
        callers = [gateway.send("POST", "/embed", {"inputs": "gone"}) for _ in range(20)]
        eventually(lambda: served.redis.xlen(served.stream()) == 20)
        for caller in callers:
            caller.close()
        served.wait_until_drained()
    assert gateway.post("/embed", {"inputs": "a"}).ok
    assert served.launched() == ["a"]
    eventually(lambda: private_keys(served) <= before[0])
    assert served.redis.xlen("encoderq:cancels") == before[1]
    assert b'_count{route="/embed",status="499"}' in gateway.get("/metrics").body


def test_a_worker_drops_the_rest_of_a_request_whose_caller_hung_up(gateway, served):
    before, texts = private_keys(served), ["hold", *(f"{n} " * 15 for n in range(100, 150))]
    caller = gateway.send("POST", "/embed", {"inputs": texts})
    served.wait_until_launched("hold")
    caller.close()
    served.wait_until_drained()
    served.wait_until_heard()
    served.release()
    assert gateway.post("/embed", {"inputs": "a"}).ok
    assert len(served.launched()) < 10
    eventually(lambda: private_keys(served) <= before)


def test_an_engines_failure_is_500_for_its_caller_alone(gateway):
    assert gateway.post("/tasks/embed", {"texts": ["a", "nan"]}).error[:2] == (500, "engine_error")
    assert gateway.post("/tasks/embed", {"texts": "a"}).ok


def test_other_weights_are_409(gateway):
    answer = gateway.post("/tasks/embed", {"texts": "a", "revision": "other"})
    assert answer.error == (409, "wrong_revision", None)


@pytest.mark.parametrize("field", ["id", "reply_to"])
@pytest.mark.parametrize("path", ["/tasks/embed", "/tasks/embed/submit"])
def test_a_caller_cannot_choose_keys(gateway, path, field):
    answer = gateway.post(path, {"texts": "a", field: "mine"})
    assert answer.status == 400
    assert f"`{field}`" in answer.json["error"]["message"]


def test_one_gateway_submits_and_another_fetches(gateway, served, tiny):
    before = private_keys(served)
    with frozen(served.workers[0]), LocalGateway(served) as other:
        answer = other.post("/tasks/embed/submit", {"texts": ["a", "b"], "lane": "bulk"})
        place = answer.headers["location"]
        assert (answer.status, place) == (202, f"/requests/{answer.json['id']}")
        assert gateway.get(f"{place}?wait_ms=10").status == 202
        waiting = gateway.send("GET", f"{place}?wait_ms=60000")
    first = answer_on(waiting).ok
    assert_vectors_of(tiny, ["a", "b"], first["result"]["vectors"])
    assert gateway.get(place).ok == first
    assert gateway.delete(place).status == 204
    assert gateway.get(place).error == gateway.delete(place).error
    assert gateway.get(place).error == (404, "request_not_found", None)
    assert private_keys(served) <= before


def test_a_submitted_request_is_cancelled_alone_or_by_its_job(gateway, served):
    with frozen(served.workers[0]):
        alone, of_job, kept = (
            gateway.post("/tasks/embed/submit", body).headers["location"]
            for body in ({"texts": "x"}, {"texts": "y", "job": "é/1"}, {"texts": "z"})
        )
        assert gateway.delete(alone).status == gateway.delete("/jobs/%C3%A9/1").status == 204
    assert gateway.get(f"{of_job}?wait_ms=60000").error == (410, "cancelled", None)
    assert gateway.get(f"{kept}?wait_ms=60000").ok
    assert served.launched() == ["z"]


def test_with_no_worker_a_wait_ends_at_the_deadline_or_the_deletion(gateway, served):
    def tracked():
        return served.redis.info("stats")["tracking_total_keys"]

    before = tracked()
    with frozen(served.workers[0]):
        late, *places = (
            gateway.post("/tasks/embed/submit", {"texts": "a", "allotted_ms": ms}).headers[
                "location"
            ]
            for ms in (100, None, None, None)
        )
        assert gateway.get(f"{late}?wait_ms=60000").error == (504, "timed_out", None)
        waits = [gateway.send("GET", f"{place}?wait_ms=60000") for place in places]
        eventually(lambda: tracked() >= before + 2)
        assert {gateway.delete(place).status for place in (late, *places)} == {204}
        assert {answer_on(each).status for each in waits} == {404}
        assert gateway.get(late).status == 404
        assert tracked() <= before


def test_a_submitted_requests_error_is_fetched(gateway):
    place = gateway.post("/tasks/embed/submit", {"texts": "a", "dtype": "?"}).headers["location"]
    assert gateway.get(f"{place}?wait_ms=60000").error == (400, "invalid_request", None)
