"""Replies as Python objects."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, kw_only=True)
class _Result:
    """What results share. `truncated` has a flag for each text. The other three say what gave
    the answer; workers of version 0.1 do not tell their precision.
    """

    truncated: list[bool]
    model: str
    revision: str
    precision: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbedResult(_Result):
    """The result of `embed`: `vectors` has a row for each text, and `tokens` a count."""

    vectors: NDArray[Any]
    tokens: list[int]


@dataclass(frozen=True, eq=False, kw_only=True)
class EncodeResult(_Result):
    """The result of `encode`: `hidden` has a row for each token, and `lengths` counts a text's."""

    hidden: NDArray[Any]
    lengths: list[int]

    def split(self) -> list[NDArray[Any]]:
        """One `[tokens, width]` view of `hidden` for each text."""
        return np.split(self.hidden, np.cumsum(self.lengths, dtype=int))[:-1]


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbedTokensResult(_Result):
    """The result of `embed_tokens`: a row for each kept token, and `lengths` counts a text's."""

    vectors: NDArray[Any]
    lengths: list[int]

    def split(self) -> list[NDArray[Any]]:
        """One `[tokens, width]` view of `vectors` for each text."""
        return np.split(self.vectors, np.cumsum(self.lengths, dtype=int))[:-1]


@dataclass(frozen=True, slots=True)
class Ranked:
    """A text's score. `index` is its place in the request."""

    index: int
    score: float


@dataclass(frozen=True, eq=False, kw_only=True)
class RerankResult(_Result):
    """The result of `rerank`, with the best text first. Workers of 0.1 count no `tokens`."""

    ranking: list[Ranked]
    tokens: list[int] | None = None


@dataclass(frozen=True, slots=True)
class Label:
    label: str
    score: float


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassifyResult(_Result):
    """The result of `classify`: a list for each text, with the likeliest label first."""

    labels: list[list[Label]]


@dataclass(frozen=True, slots=True)
class Entity:
    """A named entity, whose words are `text[start:end]`."""

    label: str
    start: int
    end: int
    score: float


@dataclass(frozen=True, eq=False, kw_only=True)
class TagResult(_Result):
    """The result of `tag`: a list of entities for each text."""

    entities: list[list[Entity]]


@dataclass(frozen=True, slots=True)
class SparseVector:
    """A sparse vector: `values[n]` is the weight of the token whose id is `indices[n]`."""

    indices: list[int]
    values: list[float]


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbedSparseResult(_Result):
    """The result of `embed_sparse`: a sparse vector for each text."""

    vectors: list[SparseVector]


@dataclass(frozen=True, eq=False, kw_only=True)
class GenerateResult(_Result):
    """The result of `generate`: lists with an entry for each text. `tokens` counts the end."""

    texts: list[str]
    finish_reasons: list[str]
    tokens: list[int]
    steps: list[int]


@dataclass(frozen=True, eq=False, kw_only=True)
class TranscribeResult:
    """The result of `transcribe`. `language` is None if none was given and there is no speech."""

    text: str
    language: str | None
    model: str
    revision: str
    precision: str | None = None
