"""all-MiniLM-L6-v2 through Redis, against what sentence-transformers gave."""

import numpy as np
import pytest

from encoderq import RequestError
from encoderq_worker.backends.check import cosines
from tests.reference import recorded
from tests.reference.texts import PARAGRAPH, QUESTION, TEXTS
from tests.support.models import MINILM

REFERENCE = recorded(MINILM)
IDS = np.split(REFERENCE["ids"], np.cumsum(REFERENCE["lengths"]))[:-1]
VECTOR = REFERENCE["vectors"][[TEXTS.index(QUESTION)]]


def test_every_text_has_the_reference_vector(minilm):
    result = minilm.client.embed(TEXTS)
    assert result.vectors.dtype == np.float32
    assert cosines(result.vectors, REFERENCE["vectors"]).min() >= minilm.min_cosine
    np.testing.assert_allclose(np.linalg.norm(result.vectors, axis=1), 1, atol=1e-5)
    assert result.tokens == REFERENCE["lengths"].tolist()
    cut = [text for text, truncated in zip(TEXTS, result.truncated, strict=True) if truncated]
    assert cut == ["word " * 255, PARAGRAPH * 20, "!" * 5000]


def test_no_texts_give_no_rows(minilm):
    assert minilm.client.embed([]).vectors.shape == (0, 384)
    assert minilm.client.encode([]).hidden.shape == (0, 384)


def test_a_text_has_the_same_vector_alone_and_among_long_ones(minilm):
    alone = minilm.client.embed(QUESTION).vectors
    among = minilm.client.embed([PARAGRAPH * 3] * 16 + [QUESTION] + [PARAGRAPH * 3] * 15).vectors
    assert cosines(alone, among[[16]]) >= 0.99999


def test_encode_gives_each_tokens_state_from_texts_or_ids(minilm):
    ids = IDS[TEXTS.index(QUESTION)]
    for result in (
        minilm.client.encode(["a", QUESTION]),
        minilm.client.encode(input_ids=[IDS[0], ids], dtype="float16"),
    ):
        assert result.lengths == [3, len(ids)]
        assert cosines(result.split()[1], REFERENCE["hidden"]).min() >= minilm.min_cosine
    assert result.hidden.dtype == np.float16


def test_too_many_ids_are_cut_as_their_text_would_be(minilm):
    long_ids = [101, *[int(IDS[0][1])] * 300, 102]
    result = minilm.client.encode(input_ids=[long_ids])
    assert (result.lengths, result.truncated) == ([256], [True])
    assert cosines(result.hidden, minilm.client.encode("a " * 300).hidden).min() >= 0.9999


def test_a_prompt_is_applied_once(minilm):
    vectors = minilm.client.embed(QUESTION, prompt="query: ").vectors
    assert cosines(vectors, REFERENCE["prompted"]) >= minilm.min_cosine


def test_normalize_can_be_turned_off(minilm):
    vectors = minilm.client.embed(QUESTION, normalize=False).vectors
    np.testing.assert_allclose(vectors[0], REFERENCE["hidden"].mean(axis=0), atol=3e-3)


def test_fewer_dimensions_are_normalised_again(minilm):
    vectors = minilm.client.embed(QUESTION, dimensions=100).vectors
    np.testing.assert_allclose(
        vectors, VECTOR[:, :100] / np.linalg.norm(VECTOR[:, :100]), atol=1e-3
    )


def test_compact_types(minilm):
    half, byte, bits = (
        minilm.client.embed(QUESTION, dtype=dtype).vectors
        for dtype in ("float16", "int8", "ubinary")
    )
    assert (half.dtype, byte.dtype, bits.dtype, bits.shape) == ("float16", "int8", "uint8", (1, 48))
    np.testing.assert_allclose(half, VECTOR, atol=1e-3)
    np.testing.assert_allclose(byte, VECTOR * 127, atol=0.6)
    is_clear = abs(VECTOR) > 1e-3
    assert np.array_equal(np.unpackbits(bits, axis=1)[is_clear], (VECTOR > 0)[is_clear])


def test_overflow_can_be_an_error_that_names_the_text(minilm):
    with pytest.raises(RequestError, match="256 tokens") as raised:
        minilm.client.embed(["a", "word " * 255], overflow="error")
    assert (raised.value.code, raised.value.index) == ("too_large", 1)
