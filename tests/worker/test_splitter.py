"""The splitter, with real tokenizers of each kind."""

import random
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from encoderq_worker.core.errors import RequestFailure
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.splitter import Splitter
from tests.support.models import MINILM, without_weights

# WordPiece, byte-level BPE and Unigram.
MODELS = [MINILM, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
PIECES = ["the ", "Antidisestablishment", "e.g. ", ". ", "!", " ", "\t", "\n", "\r\n\r\n", "\xa0"]
PIECES += ["\0", "東京は", "。", "ภาษาไทยที่", "नमस्ते। ", "e\u0301", "👩🏽\u200d🚀", "[SEP]"]
PIECES += ["-" * 70, " " * 900]


@cache
def counter(model):
    return Tokenizer(without_weights(model)).count_whole


def chunks(text, most, overlap=0, count=lambda text: len(text.split())):
    return [text[start:end] for start, end in Splitter(count, most, overlap).spans(text)]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow_variants
@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=80), st.integers(10, 60), st.integers(0, 4))
def test_chunks_fit_go_forward_and_cover_all_but_white_space(model, pieces, most, overlap):
    text, count = "".join(pieces), counter(model)
    spans = list(Splitter(count, most, overlap).spans(text))
    uncovered = list(text)
    for start, end in spans:
        assert text[start:end] == text[start:end].strip() != ""
        assert count(text[start:end]) <= most
        uncovered[start:end] = " " * (end - start)
    assert not "".join(uncovered).strip()
    for (start, end), (next_start, next_end) in pairwise(spans):
        assert start < next_start
        assert end < next_end
        assert count(text[next_start:end]) - count("") <= overlap
        assert overlap or end <= next_start


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A b.\n\nC d. E f g h.", ["A b.", "C d. E f g h."]),
        ("A b\r\n \r\nC\r\n\r\nD. E f g h", ["A b\r\n \r\nC", "D. E f g h"]),
        ("A b.\r\nC d. E f g.", ["A b.", "C d. E f g."]),
        ("A b. C\r\nd e f g.", ["A b.", "C\r\nd e f g."]),
        ('A "b!" C e.g. d e f', ['A "b!"', "C e.g. d e f"]),
        ("a b. c d e f g", ["a b.", "c d e f g"]),
        ("a b\nc d e f g", ["a b", "c d e f g"]),
        (" a b c d e f g ", ["a b c d e f", "g"]),
        (" \n", []),
    ],
)
def test_it_cuts_at_paragraphs_else_sentences_else_words(text, expected):
    assert chunks(text, 6) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("一二。「三！」四五六", ["一二。", "「三！」", "四五六"]),
        ("一二三四五六七八", ["一二三四五六", "七八"]),
        ("नम। सते कल", ["नम।", "सते कल"]),
        ("abcdef\u0301g", ["abcde", "f\u0301g"]),
        ("abc👩🏽\u200d🚀", ["abc", "👩🏽\u200d🚀"]),
    ],
)
def test_it_cuts_any_script_and_parts_no_letter_from_its_marks(text, expected):
    assert chunks(text, 6, count=len) == expected


def test_an_overlap_is_whole_words_where_there_are_any():
    assert chunks("a b c d e f g", 4, 2) == ["a b c d", "c d e f", "e f g"]
    assert chunks("一二三四五六七", 4, 2, len) == ["一二三四", "三四五六", "五六七"]
    assert chunks("ab cde fg", 6, 2, len) == ["ab cde", "fg"]


def test_a_character_that_cannot_fit_is_refused():
    with pytest.raises(RequestFailure, match="single character"):
        chunks("a東", 2, count=lambda text: len(text.encode()))


@pytest.mark.parametrize(
    "letters", ["a", "!", "東京は", "ab ", "\u0301", " " * 999 + "a", "a\n\n."]
)
def test_the_text_that_is_tokenised_grows_linearly(letters):
    def chars_tokenised(size):
        seen = []
        text = "".join(random.Random(0).choices(letters, k=size))
        chunks(text, 64, 8, lambda text: seen.append(len(text)) or counter(MINILM)(text))
        return sum(seen)

    assert chars_tokenised(40_000) < min(4.8 * chars_tokenised(10_000), 40 * 40_000)
