"""Replies as Python objects."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq import wire
from encoderq.errors import Cancelled, RequestError, TimedOut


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


def read_reply(task: str, reply: dict[str, Any]) -> Any:
    """The result of an `ok` reply. Any other reply raises."""
    if reply["status"] != "ok":
        error = reply["error"]
        if reply["status"] == "cancelled":
            raise Cancelled(error["message"])
        if reply["status"] == "timed_out":
            raise TimedOut(error["message"])
        raise RequestError(error["message"], error["code"], error.get("index"))

    return _result(task, reply)


def _result(task: str, reply: dict[str, Any]) -> Any:
    result = reply["result"]
    shared = {
        "truncated": result.get("truncated"),
        "model": reply["model"],
        "revision": reply["revision"],
        "precision": reply.get("precision"),
    }
    match task:
        case "embed":
            vectors = wire.array(result["vectors"])
            return EmbedResult(vectors=vectors, tokens=result["tokens"], **shared)
        case "encode":
            hidden = wire.array(result["hidden"])
            return EncodeResult(hidden=hidden, lengths=result["lengths"], **shared)
        case "rerank":
            return RerankResult(ranking=_each(Ranked, result["ranking"]), **shared)
        case "classify":
            return ClassifyResult(labels=[_each(Label, x) for x in result["labels"]], **shared)
        case "tag":
            return TagResult(entities=[_each(Entity, x) for x in result["entities"]], **shared)
        case "embed_sparse":
            return EmbedSparseResult(vectors=_each(SparseVector, result["vectors"]), **shared)
        case "generate":
            names = ("texts", "finish_reasons", "tokens", "steps")
            return GenerateResult(**{name: result[name] for name in names}, **shared)
        case "transcribe":
            del shared["truncated"]
            return TranscribeResult(text=result["text"], language=result["language"], **shared)
    # A task that only a newer worker knows.
    return result


def _each(kind: Any, maps: list[dict[str, Any]]) -> list[Any]:
    """Fields that only a newer worker knows are left out."""
    values = itemgetter(*kind.__match_args__)
    return [kind(*values(each)) for each in maps]
