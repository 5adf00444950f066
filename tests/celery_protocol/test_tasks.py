"""Single tasks from a stock app."""

import json
import uuid
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from celery.exceptions import TaskRevokedError, TimeLimitExceeded

from encoderq.connection import connect
from encoderq.queues import depths
from encoderq.redis_url import with_database
from tests.support.celery_side import Theirs, message, push, state, value
from tests.support.models import assert_vectors_of
from tests.support.site import encoderq, eventually, frozen


@pytest.mark.parametrize(
    "options",
    [{}, {"serializer": "msgpack"}, {"compression": "gzip"}, *({"priority": n} for n in (3, 6, 9))],
    ids=str,
)
def test_send_task(shared, theirs, options):
    texts = ["one", "", "três"]
    sent = theirs.app.send_task(
        "encoderq.embed", [], {"texts": texts}, queue=theirs.queue, **options
    )
    result = value(sent)
    assert_vectors_of(shared.model_folder, texts, result["vectors"])
    assert result["truncated"] == [False] * 3
    assert abs(datetime.now(timezone.utc) - sent.date_done) < timedelta(minutes=5)
    assert 3600 < shared.redis.ttl(f"celery-task-meta-{sent.id}") <= 86400


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "ubinary"])
def test_json_holds_the_same_numbers_as_the_native_protocol(shared, theirs, dtype):
    plain = shared.client.embed(["a", "b"], dtype=dtype, dimensions=40, timeout=60).vectors
    listed = value(theirs.embed(["a", "b"], dtype=dtype, dimensions=40).delay())["vectors"]
    np.testing.assert_array_equal(np.array(listed, plain.dtype), plain)


def test_bytes_in_json_are_text(shared, theirs):
    assert_vectors_of(shared.model_folder, ["a"], value(theirs.embed([b"a"]).delay())["vectors"])


@pytest.mark.parametrize(
    ("args", "kwargs", "words", "index"),
    [
        ((["a", "\ud800"],), {}, "not valid UTF-8", 1),
        ((), {"text": "a"}, "texts is required", None),
        (("a",), {"texts": "b"}, "more than once", None),
        (("a",), {"reply_to": "x"}, "no field 'reply_to'", None),
    ],
)
def test_a_fault_of_the_request_is_a_value_error(theirs, args, kwargs, words, index):
    with pytest.raises(ValueError, match=words) as caught:
        value(theirs.embed(*args, **kwargs).delay())
    assert caught.value.args[1:] == ("invalid_request", index)


def test_a_fault_of_the_engine_is_a_runtime_error(theirs):
    with pytest.raises(RuntimeError, match="engine_error"):
        value(theirs.embed("fail").delay())


def test_pickle_is_refused_unread(shared, theirs, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    with pytest.raises(ValueError, match="use the json or msgpack serializer"):
        value(theirs.embed(Trap()).apply_async(serializer="pickle"))
    assert not (tmp_path / "opened").exists()


@pytest.mark.parametrize("how", ["countdown", "eta"])
def test_a_delayed_task_waits_in_redis(shared, theirs, how):
    eta = datetime.now(timezone.utc) + timedelta(seconds=2)
    sent = theirs.embed("later").apply_async(**{how: eta if how == "eta" else 2}, time_limit=1.5)
    eventually(
        lambda: depths(shared.redis, [shared.model])[shared.model, "live"].delayed or sent.ready()
    )
    assert_vectors_of(shared.model_folder, ["later"], value(sent)["vectors"])
    assert sent.date_done >= eta - timedelta(milliseconds=5)
    eventually(lambda: not shared.redis.keys("encoderq:envelopes:*:*:*"))


@pytest.mark.parametrize("options", [{"expires": 0.05}, {"expires": 1, "countdown": 3600}], ids=str)
def test_an_expired_task_is_revoked(shared, theirs, options):
    with frozen(shared.workers[0]):
        sent = theirs.embed("victim").apply_async(**options)
        shared.let_pass(60)
    with pytest.raises(TaskRevokedError, match="expired"):
        value(sent)
    assert "victim" not in shared.launched()


@pytest.mark.parametrize(
    ("kwargs", "options"),
    [({}, {"time_limit": 1}), ({}, {"soft_time_limit": 1}), ({"allotted_ms": 1000}, {})],
)
def test_a_time_limit_counts_from_when_a_worker_takes_the_task(shared, theirs, kwargs, options):
    sent = theirs.embed("hold", **kwargs).apply_async(**options)
    shared.wait_until_launched("hold")
    shared.let_pass(1005)
    shared.release()
    with pytest.raises(TimeLimitExceeded) as caught:
        value(sent)
    assert caught.value.args == (1,)


def test_ignore_result_stores_nothing(shared, theirs):
    sent = theirs.embed("quiet").apply_async(ignore_result=True)
    shared.wait_until_launched("quiet")
    shared.wait_until_drained()
    assert not shared.redis.exists(f"celery-task-meta-{sent.id}")


def test_a_state_of_the_apps_own_is_replaced_but_a_final_one_is_not(shared, theirs):
    sent, revoked = uuid.uuid4().hex, uuid.uuid4().hex
    theirs.app.backend.store_result(sent, None, "SENT")
    theirs.app.backend.mark_as_revoked(revoked)
    push(shared, message(sent, {"texts": "a"}), message(revoked, {"texts": "a"}))
    shared.wait_until_drained()
    assert [state(shared, each)["status"] for each in (sent, revoked)] == ["SUCCESS", "REVOKED"]


def test_priorities_decide_the_order_and_the_lane(site):
    with Theirs(site) as theirs:
        sent = [theirs.embed(f"p{n}").apply_async(priority=n) for n in (9, 6, 3, 0)]
        queued = depths(site.redis, [site.model])
        assert [queued[site.model, lane].waiting for lane in ("live", "bulk")] == [2, 2]
        site.start_worker(faulty=True)
        for each in sent:
            value(each)
    order = site.launched().index
    assert order("p0") < order("p3")
    assert order("p6") < order("p9")


def test_results_in_another_database_and_in_msgpack(site):
    results = f"redis://127.0.0.1:{site.server.port}/5"
    site.start_worker("--result-backend", results, "--result-serializer", "msgpack")
    with Theirs(site, results) as theirs:
        theirs.app.conf.update(result_serializer="msgpack", result_accept_content=["msgpack"])
        tensor = value(theirs.embed("a").delay())["vectors"]
        with pytest.raises(ValueError, match="must be text"):
            value((theirs.embed([1]) | theirs.embed()).delay())
    vectors = np.frombuffer(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])
    assert_vectors_of(site.model_folder, ["a"], vectors)
    site.wait_until_drained()
    assert not site.redis.keys("celery-task-meta-*")
    assert len(connect(with_database(site.url, 5)).keys("celery-task-meta-*")) == 3


@pytest.mark.slow
def test_results_in_another_redis_are_refused(site, shared):
    run = encoderq(
        "worker", "--redis", site.url, "--model", site.model_folder, "--result-backend", shared.url
    )
    assert run.returncode == 1
    assert "a database of the same Redis" in run.stderr


NAMELESS = [b"hello", b"{}", b"[]", b"\xff\x00", b'{"body": "e30=", "hea', message(17)]


@pytest.mark.parametrize("junk", NAMELESS, ids=range(len(NAMELESS)))
def test_a_message_with_no_id_is_dead_lettered(shared, theirs, junk):
    push(shared, junk)
    assert value(theirs.embed("a").delay())["tokens"] == [3]
    shared.wait_until_drained()
    ((_, dead),) = shared.redis.xrange("encoderq:dead")
    assert b"no readable id" in dead[b"why"]
    assert dead[b"field:envelope"] == (
        junk if isinstance(junk, bytes) else json.dumps(junk).encode()
    )


GOOD = {"texts": "a"}
MALFORMED = {
    "not valid base64": message(kwargs=GOOD) | {"body": "!!"},
    "has no body": message(kwargs=GOOD) | {"body": None},
    "not valid JSON": message(body=b"[[], {"),
    "not one whole msgpack": message(body=b"\x93\x90", **{"content-type": "application/x-msgpack"}),
    "protocol 2": message(body=b'{"task": "encoderq.embed"}'),
    "kwargs a map": message(kwargs=[1]),
    "nested too deeply": message(body=b"[" * 100_000),
    "more than 1000000 values": message(body=b"[" + b"[]," * 200_000 + b"1]"),
    "takes such as encoderq.embed": message(kwargs=GOOD, headers={"task": "theirs.echo"}),
    "cannot do the task": message(kwargs=GOOD, headers={"task": "encoderq.paint"}),
    "eta must be a time": message(kwargs=GOOD, headers={"eta": "soon"}),
    "numbers of seconds": message(kwargs=GOOD, headers={"timelimit": "5"}),
    "stamps must be a map": message(kwargs=GOOD, headers={"stamps": [1]}),
    "not validly compressed": message(kwargs=GOOD, headers={"compression": "application/x-gzip"}),
    "chain must hold": message(kwargs=GOOD, workflow={"chain": [1]}),
}


@pytest.mark.parametrize("words", MALFORMED)
def test_a_malformed_message_with_an_id_fails(shared, words):
    push(shared, MALFORMED[words])
    stored = state(shared, MALFORMED[words]["headers"]["id"])
    assert (stored["status"], stored["result"]["exc_type"]) == ("FAILURE", "ValueError")
    assert words in stored["result"]["exc_message"][0]
