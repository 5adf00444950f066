"""Runs long texts as several chunks each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.models.chat import ChatTemplate
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.sequences import Sequences
from encoderq_worker.tasks.splitter import Splitter

Span = tuple[int, int]
#: Gives one sequence for each of some chunks.
Sequencer = Callable[[list[str]], Iterator[Sequences]]

_CHUNKS_A_SHARE = 128
# So that a passage which a cut goes through is mostly whole in one of the two windows.
_OVERLAP_SHARE = 8
_MOST_CHARS_A_TOKEN = 16


def counter(
    tokenizer: Tokenizer, template: ChatTemplate | None, before: Sequence[str], prompt: str
) -> Callable[[str], int]:
    """What counts a text's tokens with its prompt, or in a template after the texts `before`."""
    if template:
        bare = tokenizer.without_special_tokens()
        return lambda text: bare.count_whole(template.render([*before, text], prompt))
    return lambda text: tokenizer.count_whole(prompt + text)


def of_chunks(
    texts: Sequence[str], split: Callable[[str], Iterable[Span]], sequences: Sequencer
) -> Iterator[tuple[Sequences, list[Span]]]:
    """Give the chunks a share at a time, each with its text's index in `items`, and their spans."""
    chunks = ((index, span) for index, text in enumerate(texts) for span in split(text))
    while share := list(islice(chunks, _CHUNKS_A_SHARE)):
        part = Sequences.join(list(sequences([texts[n][start:end] for n, (start, end) in share])))
        part.items = [index for index, _ in share]
        yield part, [span for _, span in share]


def of_rerank_windows(
    texts: Sequence[str], count: Callable[[str], int], most: int, sequences: Sequencer
) -> Iterator[Sequences]:
    """Cover each text with windows that overlap. One that fits is its own window, unchanged."""
    splitter = Splitter(count, most, (most - count("")) // _OVERLAP_SHARE)

    def split(text: str) -> Iterable[Span]:
        is_short = len(text) <= _MOST_CHARS_A_TOKEN * most and count(text) <= most
        return [(0, len(text))] if is_short or text.isspace() else splitter.spans(text)

    return (part for part, _ in of_chunks(texts, split, sequences))


def best_of_windows(
    items: Sequence[int], scores: NDArray[Any], tokens: list[int], truncated: list[bool]
) -> tuple[NDArray[Any], list[int], list[bool]]:
    """For each text: its best window's score, all its windows' tokens, and whether any was cut."""
    (starts,) = np.diff(items, prepend=-1).nonzero()
    were_cut = np.logical_or.reduceat(truncated, starts).tolist()
    return np.maximum.reduceat(scores, starts), np.add.reduceat(tokens, starts).tolist(), were_cut
