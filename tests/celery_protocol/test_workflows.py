"""Workflows that mix our tasks with a stock app's."""

import uuid

import pytest
from celery import chord, group
from celery.exceptions import ChordError, TaskRevokedError

from tests.support.celery_side import Theirs, message, push, state, value
from tests.support.models import assert_vectors_of
from tests.support.site import eventually, frozen

WORDS = ["one", "two", "three", "four"]


def notes(site, count=1):
    eventually(lambda: site.redis.llen("test:notes") >= count)
    site.wait_until_drained()
    return [note.decode() for note in site.redis.lrange("test:notes", 0, -1)]


def assert_one_each(site, texts, results):
    assert_vectors_of(site.model_folder, texts, [result["vectors"][0] for result in results])


def test_group(shared, theirs):
    assert_one_each(shared, WORDS, value(group(map(theirs.embed, WORDS), app=theirs.app).delay()))


@pytest.mark.parametrize("options", [{}, {"queue": "side"}, {"serializer": "pickle"}], ids=str)
def test_a_chain_from_their_task_through_ours_to_theirs(shared, theirs, options):
    steps = theirs.task("split", " ".join(WORDS)) | theirs.embed() | theirs.task("echo", **options)
    assert_vectors_of(shared.model_folder, WORDS, value(steps.delay())["vectors"])


def test_a_chain_of_our_own_tasks(shared, theirs):
    steps = theirs.embed("a") | theirs.embed("b").set(immutable=True)
    assert_vectors_of(shared.model_folder, ["b"], value(steps.delay())["vectors"])


def test_a_step_that_ignores_its_result_still_passes_it_on(shared, theirs):
    first = theirs.embed(WORDS).set(ignore_result=True)
    first.apply_async(link=theirs.task("note", "test:notes"))
    assert notes(shared) == ["4"]


def test_link_runs_on_success_alone(shared, theirs):
    note = theirs.task("note", "test:notes")
    theirs.embed(WORDS).apply_async(link=[note, note], link_error=note)
    assert notes(shared, 2) == ["4", "4"]


def test_link_error_gets_the_task_id(shared, theirs):
    note = theirs.task("note", "test:notes")
    sent = theirs.embed([1]).apply_async(link=note, link_error=note)
    assert notes(shared) == [sent.id]


def test_a_failure_reaches_the_end_of_its_chain(shared, theirs):
    last = (theirs.embed([1]) | theirs.task("echo") | theirs.task("echo")).delay()
    assert state(shared, last.id)["result"]["exc_message"][1:] == ["invalid_request", 0]


def test_a_chord_keeps_its_members_order(shared, theirs):
    members = [theirs.embed(word).set(priority=9 - 3 * n) for n, word in enumerate(WORDS)]
    *ours, their_own = value(chord([*members, theirs.task("echo", 7)], theirs.task("echo")).delay())
    assert_one_each(shared, WORDS, ours)
    assert their_own == 7


def test_a_chord_whose_body_is_ours(shared, theirs):
    sent = chord([theirs.task("echo", word) for word in WORDS], theirs.embed()).delay()
    assert_vectors_of(shared.model_folder, WORDS, value(sent)["vectors"])


def test_a_chord_within_a_chain_and_a_group_within_a_chord(shared, theirs):
    inner = theirs.embed("a") | group([theirs.task("echo"), theirs.task("echo")], app=theirs.app)
    first, second = value((inner | theirs.task("echo")).delay())
    assert_one_each(shared, ["a", "a"], [first, second])

    nested = theirs.embed("a") | group([theirs.embed(w).set(immutable=True) for w in "bc"])
    alone, pair = value(chord([theirs.embed("d"), nested], theirs.task("echo")).delay())
    assert_one_each(shared, ["d", "b", "c"], [alone, *pair])


@pytest.mark.parametrize("in_a_chain", [False, True])
def test_a_failing_member_fails_its_chord(shared, theirs, in_a_chain):
    bad = theirs.embed([1]) | theirs.task("echo") if in_a_chain else theirs.embed([1])
    body = theirs.task("echo").on_error(theirs.task("note", "test:notes"))
    sent = chord([theirs.embed("a"), bad], body).delay()
    assert state(shared, sent.id)["result"]["exc_type"] == ChordError.__name__
    assert notes(shared) == [sent.id]


@pytest.mark.parametrize("in_a_chain", [False, True])
@pytest.mark.parametrize("by", ["our cancel", "their worker"])
def test_a_revoked_member_fails_its_chord(shared, theirs, by, in_a_chain):
    victim = theirs.embed("victim").set(task_id=uuid.uuid4().hex)
    member = victim | theirs.task("echo") if in_a_chain else victim
    with frozen(shared.workers[0]):
        sent = chord([theirs.embed("a"), member], theirs.task("echo")).delay()
        if by == "our cancel":
            shared.cancel(id=victim.id)
        else:
            theirs.app.control.revoke(victim.id, destination=["theirs@local"])
            state(shared, victim.id)
    stored = state(shared, sent.id)
    assert stored["result"]["exc_type"] == ChordError.__name__
    assert TaskRevokedError.__name__ in stored["result"]["exc_message"][0]
    assert state(shared, victim.id)["status"] == "REVOKED"


def test_a_chord_is_finished_after_its_last_members_worker_died(shared, theirs):
    """That worker had claimed the chord, and its claim outlasts its lease."""
    with frozen(shared.workers[0]):
        sent = chord([theirs.embed("a")], theirs.task("echo")).delay()
        shared.redis.set(f"celery-taskset-meta-{sent.parent.id}.c", "a claim", px=2000)
    assert_one_each(shared, ["a"], value(sent))


@pytest.mark.parametrize("serializer", ["json", "msgpack"])
@pytest.mark.slow
def test_a_member_too_large_to_read_fails_its_chord(site, serializer):
    site.start_worker("--max-request-bytes", 1000)
    with Theirs(site) as theirs:
        huge = theirs.embed("a" * 2_000_000).set(serializer=serializer)
        sent = chord([theirs.embed("a"), huge], theirs.task("echo")).delay()
        assert "--max-request-bytes" in state(site, sent.id)["result"]["exc_message"][0]


@pytest.mark.slow
def test_steps_with_no_queue_go_to_the_default_queue(site):
    site.start_worker("--default-queue", "main")
    with Theirs(site) as theirs:
        (theirs.embed("a") | theirs.task("echo")).delay()
    site.wait_until_drained()
    assert (site.redis.llen("main"), site.redis.llen("celery")) == (1, 0)


def test_a_step_that_cannot_be_sent_fails_and_is_dead_lettered(shared):
    name = uuid.uuid4().hex
    step = {
        "task": "theirs.echo",
        "args": [],
        "kwargs": {},
        "options": {"task_id": name, "countdown": "soon"},
    }
    push(shared, message(kwargs={"texts": "a"}, workflow={"chain": [step]}))
    assert "could not be sent" in state(shared, name)["result"]["exc_message"][0]
    shared.wait_until_drained()
    ((_, dead),) = shared.redis.xrange("encoderq:dead")
    assert b"workflow" in dead[b"why"]
