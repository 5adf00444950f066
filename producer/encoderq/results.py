"""Replies as Python objects."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, kw_only=True)
class _Answer:
    """What gave the answer. Workers of version 0.1 do not tell their precision."""

    model: str
    revision: str
    precision: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class _Result(_Answer):
    """The result of a task that cuts long texts. `truncated` has a flag for each text."""

    truncated: list[bool]


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbedResult(_Result):
    """The result of `embed`: `vectors` has a row for each text, and `tokens` a count."""

    vectors: NDArray[Any]
    tokens: list[int]


@dataclass(frozen=True, slots=True)
class Span:
    """A chunk, which is `texts[index][start:end]`."""

    index: int
    start: int
    end: int


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbedChunksResult(_Answer):
    """The result of `embed_chunks`: for each chunk a row of `vectors`, a span and a count."""

    vectors: NDArray[Any]
    spans: list[Span]
    tokens: list[int]


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenizeResult(_Answer):
    """The result of `tokenize`: each text's token ids, with the special tokens, and not cut."""

    ids: list[list[int]]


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


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of speech, with its times in seconds."""

    start: float
    end: float
    text: str


@dataclass(frozen=True, eq=False, kw_only=True)
class TranscribeResult(_Answer):
    """The result of `transcribe`. `language` is None if none was given and there is no speech."""

    text: str
    language: str | None
    #: In seconds. Workers of 0.1 do not tell it.
    duration: float | None = None
    #: With `timestamps`.
    segments: list[Segment] | None = None
