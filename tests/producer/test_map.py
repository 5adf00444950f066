"""`map`, for every task. `test_embed_iter.py` has its window, its outages and its revisions."""

import numpy as np
import pytest

from encoderq import RequestError, Segment
from encoderq.testing import FakeAsyncClient, FakeClient

TEXTS = ["Ada wrote", "", "one two three four five", "to Bob"]


@pytest.mark.parametrize(
    ("task", "whole"),
    [
        ("embed", lambda result: result.vectors),
        ("tokenize", lambda result: result.ids),
        ("encode", lambda result: result.split()),
        ("classify", lambda result: result.labels),
        ("tag", lambda result: result.entities),
        ("embed_sparse", lambda result: result.vectors),
        ("embed_tokens", lambda result: result.split()),
        ("generate", lambda result: result.texts),
    ],
)
def test_each_item_gets_its_part_of_the_tasks_result(task, whole):
    fake = FakeClient(dimensions=4)
    found = list(fake.map(task, iter(TEXTS), batch_size=3))
    assert [(x["lane"], len(x["texts"])) for x in fake.requests] == [("bulk", 3), ("bulk", 1)]
    np.testing.assert_equal(found, list(whole(getattr(fake, task)(TEXTS))))


def test_a_text_gets_the_chunks_that_it_would_have_alone(served):
    texts = ["a b c d e f g", "  ", "h i"]
    for text, ours in zip(
        texts, served.client.map("embed_chunks", texts, max_tokens=5), strict=True
    ):
        alone = served.client.embed_chunks(text, max_tokens=5)
        assert (ours.spans, ours.tokens) == (alone.spans, alone.tokens)
        np.testing.assert_allclose(ours.vectors, alone.vectors, atol=1e-5)


def test_pairs_in_a_row_share_a_request_if_they_share_the_query():
    fake, pairs = FakeClient(), [("a", "b"), ("a", "a"), ("c", "c d"), ("a", "e a")]
    scores = list(fake.map("rerank", pairs, scores="raw"))
    assert [(x["query"], len(x["texts"])) for x in fake.requests] == [("a", 2), ("c", 1), ("a", 1)]
    alone = [fake.rerank(*pair, scores="raw").ranking[0].score for pair in pairs]
    assert scores == pytest.approx(alone)
    assert list(fake.map("rerank", ["b", "a"], query="a", scores="raw")) == scores[:2]


@pytest.mark.parametrize(
    ("task", "items", "options", "words"),
    [
        ("rerank", ["ab"], {}, "pair of a query and a text"),
        ("rerank", [("a", "b")], {"top_k": 1}, "top_k does not apply"),
        ("summarise", ["a"], {}, "there is no task"),
        ("classify", {"text": ["a"]}, {}, "is a table"),
    ],
)
def test_a_mistaken_call_is_named(task, items, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        next(FakeClient().map(task, items, **options))


async def test_recordings_come_from_an_async_source_and_a_bad_one_fails_alone(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(b"hello")

    async def files():
        for each in (path, "no bytes", b"again", tmp_path / "gone.wav"):
            yield each

    results = FakeAsyncClient().map("transcribe", files(), timestamps=True, return_errors=True)
    first, second, third, fourth = [each async for each in results]
    assert (first.segments, third.text) == ([Segment(0, 1, "hello")], "again")
    assert isinstance(second, RequestError)
    assert (second.index, fourth.index) == (1, 3)
    assert "gone.wav" in fourth.message
