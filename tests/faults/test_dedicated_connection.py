"""The connection that claims and commits go through."""

from itertools import count
from types import SimpleNamespace

import pytest
import redis

from encoderq_worker.broker import connection
from encoderq_worker.broker.connection import DedicatedConnection


@pytest.fixture
def echo(site):
    return site.redis.register_script("return {KEYS, ARGV}")


def test_any_word_arrives_as_it_was_and_a_script_loads_itself(site, echo):
    words = [b"", b"\r\n$1\r\n", "é ü", 12, b"x" * 100_000]
    before, (keys, arguments) = DedicatedConnection(site.redis).run_after(
        [("ECHO", "a b")], echo, ["k"], words
    )
    assert (before, keys) == (b"a b", [b"k"])
    assert arguments == [b"", b"\r\n$1\r\n", "é ü".encode(), b"12", b"x" * 100_000]


def test_a_refused_command_leaves_no_answer_behind(site, echo):
    ours = DedicatedConnection(site.redis)
    refusal, answer = ours.run_after([("NONSENSE",)], echo, [], ["first"])
    assert isinstance(refusal, redis.ResponseError)
    assert answer == [[], [b"first"]]
    assert ours.run(echo, [], ["second"]) == [[], [b"second"]]


def test_a_connection_that_was_closed_while_idle_is_no_failure(site, echo, monkeypatch):
    monkeypatch.setattr(connection, "_TRUSTED_S", -1)
    ours = DedicatedConnection(site.redis)
    number, _ = ours.run_after([("CLIENT", "ID")], echo, [], [])
    assert site.redis.client_kill_filter(_id=number) == 1
    assert ours.run(echo, [], ["again"]) == [[], [b"again"]]


def test_calls_to_a_distant_redis_carry_more(site, monkeypatch):
    for round_trip_s, size in ((0.0001, 256 << 10), (0.001, 1_000_000), (0.02, 4 << 20)):
        clock = SimpleNamespace(monotonic=count(step=round_trip_s).__next__)
        monkeypatch.setattr(connection, "time", clock)
        ours = DedicatedConnection(site.redis)
        ours.open()
        assert ours.bytes_a_call == size
