from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from encoderq_worker import ModelError, ModelSpec
from encoderq_worker.models.tokenization.files import load_tokenizer
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests.support.models import MINILM, without_weights, write_saved_model

ROBERTA = "FacebookAI/roberta-base"
RUNS = st.tuples(st.sampled_from([*"a q!é東\x00\n", "the ", "[SEP]", "xz"]), st.integers(1, 130))


@cache
def short_limit(model_id):
    spec = replace(without_weights(model_id), max_tokens=12)
    return Tokenizer(spec), load_tokenizer(
        spec.folder, spec.architecture, False
    ).tokenizer.compile()


@pytest.mark.parametrize("model_id", [MINILM, ROBERTA, "FacebookAI/xlm-roberta-base"])
@given(runs=st.lists(RUNS, max_size=12))
@pytest.mark.slow_variants
def test_tokenising_a_prefix_gives_what_tokenising_everything_would(model_id, runs):
    tokenizer, whole = short_limit(model_id)
    text = "".join(part * times for part, times in runs)
    ids = whole.encode(text).ids
    (tokens,), (truncated,) = tokenizer.encode([text])
    assert truncated == (len(ids) > 12)
    assert tokens.tolist() == (ids[:11] + ids[-1:] if truncated else ids)


@pytest.fixture(scope="module", params=["qwen3-embedding", "mistral", "gemma-classifier"])
def decoders_tokenizer(request, tmp_path_factory):
    folder = write_saved_model(request.param, tmp_path_factory.mktemp("models"))
    return Tokenizer(replace(ModelSpec.load(folder), max_tokens=12))


@given(runs=st.lists(RUNS, max_size=12))
def test_the_same_holds_for_a_decoders_tokenizer(decoders_tokenizer, runs):
    text = "".join(part * times for part, times in runs)
    expected, was_cut = decoders_tokenizer.cut(decoders_tokenizer.encode_whole([text])[0])
    (tokens,), (truncated,) = decoders_tokenizer.encode([text])
    assert (tokens.tolist(), truncated) == (expected.tolist(), was_cut)


def test_the_work_on_a_huge_text_is_bounded(tiny):
    class Counting:
        chars = 0

        def encode_batch(self, texts, **options):
            self.chars += sum(map(len, texts))
            return real.encode_batch(texts, **options)

        def encode(self, text, **options):
            self.chars += len(text)
            return real.encode(text, **options)

    tokenizer = Tokenizer(ModelSpec.load(tiny))
    real, tokenizer._compiled = tokenizer._compiled, Counting()
    assert tokenizer.encode(["!" * 2_000_000])[1] == [True]
    assert tokenizer._compiled.chars < 50_000


def test_tag_refuses_a_tokenizer_other_than_wordpiece():
    with pytest.raises(ModelError, match=r"WordPiece.*BPE"):
        Tokenizer(replace(without_weights(ROBERTA), tasks=("tag",)))


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("Zürich, unaffable", ["Zürich", ",", "una", "ffa", "ble"]),
        ("\U0001f642 a\x00b\t東京", ["\U0001f642", "a\x00b", "東", "京"]),
        ("x" * 101 + " [SEP]it", ["x" * 101, "[SEP]", "it"]),
        (" " * 500 + "late", ["late"]),
    ],
)
def test_each_token_is_found_in_its_text(text, pieces):
    tokenizer = Tokenizer(replace(without_weights(MINILM), tasks=("tag",)))
    starts, ends = tokenizer.spans.find(
        text, tokenizer.template.body(tokenizer.encode([text])[0][0])
    )
    assert [text[start:end] for start, end in zip(starts, ends, strict=True)] == pieces
