"""The one table of tasks, which the clients, their fakes, the worker and bulk runs all read."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from operator import itemgetter
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from encoderq import results, wire
from encoderq.errors import Cancelled, RequestError, TimedOut

#: The fields that a request may have whatever its task is.
COMMON_FIELDS = {"id", "task", "v", "allotted_ms", "job", "revision", "traceparent"}
_OF_THE_REPLY = ("model", "revision", "precision")


@dataclass(frozen=True)
class TaskSpec:
    """A task's part of the protocol.

    Attributes:
        result: The dataclass of its result, which is read by its fields' names and types.
        needs: What a model must have in order to do it, for error messages.
        options: The names of its other fields.
        items: The field that holds its input. It is a Celery task's positional argument.
    """

    result: type
    needs: str
    options: tuple[str, ...] = ()
    items: str = "texts"

    @cached_property
    def _readers(self) -> dict[str, Callable[[Any], Any] | None]:
        hints = get_type_hints(self.result)
        return {name: _reader(hint) for name, hint in hints.items() if name not in _OF_THE_REPLY}

    def read(self, reply: dict[str, Any]) -> Any:
        """The result of an `ok` reply. Fields that only one side knows are left out."""
        given = reply["result"]
        fields = {name: reply.get(name) for name in _OF_THE_REPLY}
        for name, read in self._readers.items():
            if name in given:
                fields[name] = read(given[name]) if read else given[name]
        return self.result(**fields)


_PROMPT = ("prompt", "prompt_name")
_EMBEDDER = "a model that was trained to give vectors"
_EMBEDDING = (*_PROMPT, "normalize", "dimensions", "dtype", "overflow")
TASKS = {
    "embed": TaskSpec(results.EmbedResult, _EMBEDDER, _EMBEDDING),
    "embed_chunks": TaskSpec(
        results.EmbedChunksResult, _EMBEDDER, (*_EMBEDDING, "max_tokens", "overlap")
    ),
    "tokenize": TaskSpec(results.TokenizeResult, "a tokenizer", _PROMPT),
    "encode": TaskSpec(
        results.EncodeResult, "an encoder", ("input_ids", "input_features", "dtype", "overflow")
    ),
    "rerank": TaskSpec(
        results.RerankResult,
        "a late-interaction model, or a cross-encoder with one label",
        (*_PROMPT, "query", "top_k", "scores", "overflow"),
    ),
    "classify": TaskSpec(
        results.ClassifyResult, "a head that classifies texts", ("top_k", "scores", "overflow")
    ),
    "tag": TaskSpec(results.TagResult, "a head that classifies tokens", ("overflow",)),
    "embed_sparse": TaskSpec(
        results.EmbedSparseResult,
        "a masked-language head, as SPLADE has",
        (*_PROMPT, "top_k", "overflow"),
    ),
    "embed_tokens": TaskSpec(
        results.EmbedTokensResult,
        "a late-interaction model, such as ColBERT",
        ("prompt_name", "dtype", "overflow"),
    ),
    "generate": TaskSpec(
        results.GenerateResult,
        "a decoder that writes from text, as T5 has",
        ("max_new_tokens", "lookahead", "overflow"),
    ),
    "transcribe": TaskSpec(
        results.TranscribeResult,
        "a decoder that writes from audio, as Whisper has",
        ("language", "timestamps", "translate", "lookahead"),
        items="audio",
    ),
}


def read_reply(task: str, reply: dict[str, Any]) -> Any:
    """The result of an `ok` reply, or its bare map for a task that is not in the table.

    Raises:
        Cancelled, TimedOut, RequestError: For any other reply.
    """
    raise_unless_ok(reply)
    return TASKS[task].read(reply) if task in TASKS else reply["result"]


def raise_unless_ok(reply: dict[str, Any]) -> None:
    if reply["status"] == "ok":
        return
    error = reply["error"]
    if reply["status"] == "cancelled":
        raise Cancelled(error["message"])
    if reply["status"] == "timed_out":
        raise TimedOut(error["message"])
    raise RequestError(error["message"], error["code"], error.get("index"))


def _reader(hint: Any) -> Callable[[Any], Any] | None:
    """What makes a value of this type of its msgpack form, or None if that is the value."""
    if get_origin(hint) is UnionType:  # with None, for a field that may be left out
        return _reader(get_args(hint)[0])
    if isinstance(hint, type) and is_dataclass(hint):
        values = itemgetter(*hint.__dataclass_fields__)
        return lambda each: hint(*values(each))
    if get_origin(hint) is list and (read := _reader(*get_args(hint))):
        return lambda items: list(map(read, items))
    return wire.array if get_origin(hint) in (np.ndarray, NDArray) else None
