"""The protocol as a program without our client sees it."""

import msgpack
import pytest

from encoderq_worker.backends.devices import visible_gpus
from tests.support.models import assert_vectors_of
from tests.support.site import eventually, frozen, vectors_in


def test_a_reply_has_the_documented_form_and_expires(served, tiny):
    name = served.send(texts=["abc", "d"])
    eventually(lambda: served.redis.exists(f"encoderq:replies:{name}"))
    assert 3500 < served.redis.ttl(f"encoderq:replies:{name}") <= 3600
    reply = served.only_reply(name)

    description = msgpack.unpackb(served.redis.hget("encoderq:models", "tiny"))
    assert (description["dimensions"], description["max_tokens"]) == (64, 64)
    assert {"embed", "encode"} <= set(description["tasks"])
    assert description["precision"] == ("fp16" if visible_gpus() else "fp32")
    assert_vectors_of(tiny, ["abc", "d"], vectors_in(reply))
    del reply["result"]["vectors"]["data"]
    assert reply == {
        "id": name,
        "status": "ok",
        "model": "tiny",
        "precision": description["precision"],
        "revision": description["revision"],
        "result": {
            "vectors": {"dtype": "float32", "shape": [2, 64]},
            "tokens": [5, 3],
            "truncated": [False, False],
        },
    }


def test_one_list_can_take_many_replies(served):
    sent = {served.send(texts=["a"], reply_to="inbox", lane=lane) for lane in ("live", "bulk")}
    assert {served.reply("inbox")["id"] for _ in sent} == sent


@pytest.mark.parametrize(
    "fields",
    [
        {"texts": "abc"},
        {"texts": b"abc"},
        {"texts": [b"abc"], "task": b"embed"},
        {"texts": ["abc"], "allotted_ms": 60000.0, "v": 1.0, "dimensions": 64.0},
        {"texts": ["abc"], "reply_to": "", "job": "", "allotted_ms": None, "query": None},
    ],
)
def test_encoders_may_differ(served, tiny, fields):
    assert_vectors_of(tiny, ["abc"], vectors_in(served.ask(**fields)))


def test_keys_may_be_bin(served):
    served.send_bytes(msgpack.packb({b"id": b"all-bin", b"task": b"embed", b"texts": [b"a"]}))
    assert served.reply("all-bin")["status"] == "ok"


@pytest.mark.parametrize(
    ("fields", "code", "words", "index"),
    [
        ({}, "invalid_request", "texts is required", None),
        ({"text": "a"}, "invalid_request", "'text'", None),
        ({"texts": ["a"], "colour": 1}, "invalid_request", "no field 'colour'", None),
        ({"texts": {"a": 1}}, "invalid_request", "texts must be a list", None),
        ({"texts": ["a", 7]}, "invalid_request", "texts[1] must be text", 1),
        ({"texts": ["a", None]}, "invalid_request", "texts[1]", 1),
        ({"texts": ["a", "b", "\ud800"]}, "invalid_request", "UTF-8", 2),
        ({"texts": ["a", b"\xff\xfe"]}, "invalid_request", "UTF-8", 1),
        ({"texts": ["a"], "task": None}, "invalid_request", "task is required", None),
        ({"texts": ["a"], "task": "paint"}, "unsupported", "embed, encode", None),
        ({"texts": ["a"], "v": 2}, "unsupported", "v must be 1", None),
        ({"texts": ["a"], "allotted_ms": 0}, "invalid_request", "allotted_ms", None),
        ({"texts": ["a"], "allotted_ms": True}, "invalid_request", "allotted_ms", None),
        ({"texts": ["a"], "allotted_ms": float("nan")}, "invalid_request", "allotted_ms", None),
        ({"texts": ["a"], "reply_to": 5}, "invalid_request", "reply_to", None),
        ({"texts": ["a"], "job": "j" * 129}, "invalid_request", "job", None),
        ({"texts": ["a"], "dtype": "float64"}, "invalid_request", "float16", None),
        ({"texts": ["a"], "dimensions": 65}, "invalid_request", "1 to 64", None),
        ({"texts": ["a"], "normalize": "yes"}, "invalid_request", "normalize", None),
        ({"texts": ["a"], "prompt_name": "poem"}, "invalid_request", "'query'", None),
        ({"texts": [msgpack.ExtType(1, b"")]}, "invalid_request", "extension", None),
        ({"task": "encode"}, "invalid_request", "either texts or input_ids", None),
        ({"task": "encode", "input_ids": [[1], []]}, "invalid_request", "input_ids[1]", 1),
        ({"task": "encode", "input_ids": [[-1]]}, "invalid_request", "input_ids[0]", 0),
        ({"task": "encode", "input_ids": [[1, 10**6]]}, "invalid_request", "input_ids[0]", 0),
        ({"task": "encode", "input_ids": [[1, "a"]]}, "invalid_request", "input_ids[0]", 0),
    ],
)
def test_a_bad_request_is_told_why_and_its_mates_go_on(served, tiny, fields, code, words, index):
    with frozen(served.workers[0]):
        before, bad, after = served.send(texts="b"), served.send(**fields), served.send(texts="c")
    reply = served.only_reply(bad)
    assert (reply["status"], reply["error"]["code"]) == ("error", code)
    assert words in reply["error"]["message"]
    assert reply["error"].get("index") == index
    assert "result" not in reply
    assert_vectors_of(tiny, "b", vectors_in(served.reply(before)))
    assert_vectors_of(tiny, "c", vectors_in(served.reply(after)))


def test_a_cut_off_request_is_answered_if_its_id_survived(served):
    served.send_bytes(msgpack.packb({"id": "cut", "task": "embed", "texts": ["abcdef"]})[:-3])
    assert served.only_reply("cut")["error"]["code"] == "invalid_request"


@pytest.mark.parametrize(
    "entry",
    [
        {"request": b"hello"},
        {"request": b""},
        {"request": b"{}"},
        {"request": msgpack.packb({})},
        {"request": msgpack.packb([])},
        {"request": msgpack.packb({"texts": ["abcdef"], "id": "late"})[:12]},
        {"request": msgpack.packb({"id": 7, "task": "embed", "texts": ["a"]})},
        {"request": msgpack.packb({"id": "i" * 129, "task": "embed", "texts": ["a"]})},
        {"body": b"in the wrong field"},
    ],
)
def test_an_entry_with_no_id_is_dead_lettered_with_why(served, entry):
    served.redis.xadd(served.stream(), entry)
    served.wait_until_drained()
    ((_, dead),) = served.redis.xrange("encoderq:dead")
    assert b"no readable id" in dead[b"why"]
    assert all(dead[f"field:{name}".encode()] == value for name, value in entry.items())
    assert served.ask(texts=["a"])["status"] == "ok"


def test_a_reply_key_of_the_wrong_type_harms_nobody(served):
    served.redis.set("encoderq:replies:taken", "by someone else")
    served.send(texts=["a"], reply_to="taken")
    assert served.only_reply(served.send(texts=["a"]))["status"] == "ok"
    assert served.redis.get("encoderq:replies:taken") == b"by someone else"
    assert served.redis.xlen("encoderq:dead") == 1


@pytest.mark.slow
def test_a_run_of_calls_and_then_a_mixed_burst_are_all_answered(served, tiny):
    for number in range(200):
        assert_vectors_of(tiny, [str(number)], served.client.embed(str(number)).vectors)
    with frozen(served.workers[0]):
        for n in range(5000):
            task, lane = ("embed", "embed", "encode")[n % 3], ("live", "bulk")[n % 2]
            served.send(id=f"burst-{n}", task=task, texts=str(n), lane=lane, reply_to="burst")
    replies = {reply["id"]: reply for reply in (served.reply("burst") for _ in range(5000))}
    for n in range(5000):
        if n % 3 == 2:
            assert replies[f"burst-{n}"]["result"]["lengths"] == [len(str(n)) + 2]
        else:
            assert_vectors_of(tiny, [str(n)], vectors_in(replies[f"burst-{n}"]))
