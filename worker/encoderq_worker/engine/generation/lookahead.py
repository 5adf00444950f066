"""Lookahead decoding (Fu et al., 2024): guesses are made and verified in the same step.

A step's rows are a window of N - 1 levels with W tokens each, then up to G guesses of N - 1 tokens.
The window's first token is the last one accepted. Each of its columns is a run of Jacobi iteration,
and yields one n-gram a step. A guess is accepted as far as it is what greedy search chooses.
"""

from functools import lru_cache
from itertools import chain, cycle, islice
from typing import NamedTuple

import numpy as np

from encoderq_kernels.decoder_reference import pack_masks
from encoderq_kernels.reference import Ints
from encoderq_worker.core.types import Lookahead

Gram = tuple[int, ...]


class MaskLayout(NamedTuple):
    """Each row's position, counted from the first, and what it sees. Any prefix is a layout too."""

    offsets: Ints
    masks: Ints


@lru_cache(maxsize=64)
def layout_of(shape: Lookahead) -> MaskLayout:
    width, depth = shape.window, shape.ngram - 1
    # A row sees itself, and all that the row before it in its run of text sees.
    before = [*range(-1, width - 1), *range(width * (depth - 1))]
    for _ in range(shape.guesses):
        before += [0, *range(len(before), len(before) + depth - 1)]
    visible = np.eye(len(before), dtype=np.bool_)
    for row in range(1, len(before)):
        visible[row] |= visible[before[row]]
    return MaskLayout(visible.sum(axis=1, dtype=np.int32) - 1, pack_masks(visible))


class NgramProposer:
    """One sequence's window and pool of n-grams. `seed` is its input, which it may well quote."""

    def __init__(self, shape: Lookahead, seed: list[int]) -> None:
        self.shape = shape
        self.layout = layout_of(shape)
        self._depth = depth = shape.ngram - 1
        self._window = list(islice(cycle(seed or [0]), shape.window * depth))
        self._guesses: list[Gram] = []
        # What the window has put after each token, the newest last.
        self._pool: dict[int, dict[Gram, None]] = {}
        # The seed's n-grams are cut when they are needed: this has the places after each token.
        self._seed = [0, 0, *seed, *[0] * depth]
        self._places: dict[int, list[int]] = {}
        for place, token in enumerate(seed[:-1], 3):
            self._places.setdefault(token, []).append(place)

    def feed(self, recent: list[int]) -> list[int]:
        """The step's tokens, given the last three that were accepted, or as many as there are."""
        third, second, last = [-1, -1, *recent][-3:]
        seed, depth = self._seed, self._depth
        # The more of the text before it matches, the likelier a quotation is to go on.
        places = sorted(
            self._places.get(last, ()),
            key=lambda at: 2 if seed[at - 2] != second else seed[at - 3] != third,
        )[: self.shape.guesses]
        quoted = (tuple(seed[at : at + depth]) for at in places)
        found = dict.fromkeys(chain(quoted, reversed(self._pool.get(last, {}))))
        self._guesses = list(found)[: self.shape.guesses]
        self._window[0] = last
        return [*self._window, *chain.from_iterable(self._guesses)]

    def accept(self, chosen: list[int]) -> tuple[list[int], int]:
        """From each row's choice: the new tokens, and the row where all but the last were fed."""
        accepted, start = chosen[:1], 0
        for number, guess in enumerate(self._guesses):
            row, run = len(self._window) + number * self._depth, chosen[:1]
            for at, token in enumerate(guess, row):
                if token != run[-1]:
                    break
                run.append(chosen[at])
            if len(run) > len(accepted):
                accepted, start = run, row
        self._advance(chosen)
        return accepted, start

    def _advance(self, chosen: list[int]) -> None:
        width, size = self.shape.window, len(self._window)
        # A row that was not finite chose -1.
        levels = self._window + [max(token, 0) for token in chosen[size - width : size]]
        for column in range(width):
            grams = self._pool.setdefault(levels[column], {})
            gram = tuple(levels[column + width :: width])
            grams.pop(gram, None)
            grams[gram] = None
            if len(grams) > self.shape.guesses:
                del grams[next(iter(grams))]
        self._window = levels[width:]
