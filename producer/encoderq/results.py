"""Replies as Python objects."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, kw_only=True)
class _Result:
    """`truncated` has a flag for each text. `model`, `revision` and `precision` say what gave
    the answer; workers of version 0.1 do not tell their precision.
    """

    truncated: list[bool]
    model: str
    revision: str
    precision: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbedResult(_Result):
    """`vectors` has a row for each text, and `tokens` has a count for each."""

    vectors: NDArray[Any]
    tokens: list[int]


@dataclass(frozen=True, eq=False, kw_only=True)
class EncodeResult(_Result):
    """`hidden` has a row for each token, text after text. `lengths` says how many each text has."""

    hidden: NDArray[Any]
    lengths: list[int]

    def split(self) -> list[NDArray[Any]]:
        """One `[tokens, width]` view of `hidden` for each text."""
        return np.split(self.hidden, np.cumsum(self.lengths, dtype=int))[:-1]


@dataclass(frozen=True, slots=True)
class Ranked:
    """`index` is the text's place in the request."""

    index: int
    score: float


@dataclass(frozen=True, eq=False, kw_only=True)
class RerankResult(_Result):
    """`ranking` has the best text first."""

    ranking: list[Ranked]


@dataclass(frozen=True, slots=True)
class Label:
    label: str
    score: float


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassifyResult(_Result):
    """`labels` has a list for each text, with the likeliest label first."""

    labels: list[list[Label]]


@dataclass(frozen=True, slots=True)
class Entity:
    """Its words are `text[start:end]`."""

    label: str
    start: int
    end: int
    score: float


@dataclass(frozen=True, eq=False, kw_only=True)
class TagResult(_Result):
    """`entities` has a list for each text."""

    entities: list[list[Entity]]


@dataclass(frozen=True, slots=True)
class SparseVector:
    """`values[n]` is the weight of the token whose id is `indices[n]`."""

    indices: list[int]
    values: list[float]


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbedSparseResult(_Result):
    """`vectors` has one for each text."""

    vectors: list[SparseVector]


@dataclass(frozen=True, eq=False, kw_only=True)
class GenerateResult(_Result):
    """Each list has an entry for each text. `tokens` counts the end token too."""

    texts: list[str]
    finish_reasons: list[str]
    tokens: list[int]
    steps: list[int]


@dataclass(frozen=True, eq=False, kw_only=True)
class TranscribeResult:
    """`language` is a code such as `en`, or None if none was given and there is no speech."""

    text: str
    language: str | None
    model: str
    revision: str
    precision: str | None = None
