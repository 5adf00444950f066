"""A task's requests and results, item by item: what `map` and bulk runs need to know of it."""

import io
import wave
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from encoderq import results
from encoderq.tasks import TASKS

# A batch of long texts ends early, so that memory and the worker's limits do not depend on them.
BATCH_CHARS = 1 << 18


class BadItem(Exception):
    """An item that is alone in its batch cannot even be sent."""


class Items:
    """The items of a task that takes a list of texts."""

    #: How many requests to keep open, by default.
    window = 16
    #: Whether an error that names no item must be the fault of the options.
    errors_name_the_item = True

    def __init__(self, task: str) -> None:
        self.task, self.field = task, TASKS[task].items

    def fields(self, items: Sequence[Any]) -> dict[str, Any]:
        return {self.field: items}

    def may_share(self, _first: Any, _other: Any) -> bool:
        """Whether two items can be in one request."""
        return True

    def size(self, item: Any) -> int:
        if isinstance(item, str | bytes):
            return len(item)
        return sum(map(self.size, item)) if isinstance(item, tuple | list) else 0

    def sample(self) -> Any:
        """An item that no worker refuses, unless the options are at fault."""
        return "a"

    def values(self, result: Any, count: int) -> Sequence[Any]:
        """The part of a result that belongs to each of its `count` items."""
        if isinstance(result, results.EmbedChunksResult):
            return _chunks_by_text(result, count)
        return _VALUES[self.task](result)

    def without_index(self, message: str, index: int) -> str:
        """A place in some batch means nothing to the caller."""
        named = message.replace(f"{self.field}[{index}]", "the text")
        return named.replace(f"item {index}", "the text")


class _Pairs(Items):
    """Each is a query and a text. Those in a row that have the same query share a request."""

    window = 128
    errors_name_the_item = False

    def fields(self, items: Sequence[Any]) -> dict[str, Any]:
        if isinstance(items[0], str):
            raise TypeError("each item must be a pair of a query and a text; or pass query=")
        if not _is_pair(items[0]):
            raise BadItem("the item must be a pair of a query and a text")
        return {"query": items[0][0], self.field: [text for _, text in items]}

    def may_share(self, first: Any, other: Any) -> bool:
        is_text = all(_is_pair(each) and isinstance(each[0], str) for each in (first, other))
        return is_text and bool(first[0] == other[0])

    def sample(self) -> Any:
        return "a", "a"


class _Recordings(Items):
    """Each is a file's bytes or its `Path`, in a request of its own."""

    errors_name_the_item = False

    def fields(self, items: Sequence[Any]) -> dict[str, Any]:
        (audio,) = items
        try:
            return {self.field: audio.read_bytes() if isinstance(audio, Path) else audio}
        except OSError as error:
            raise BadItem(f"the file cannot be read: {error}") from None

    def may_share(self, _first: Any, _other: Any) -> bool:
        return False

    def sample(self) -> Any:
        return wav_of(bytes(3200), 16_000)


def items_of(task: str, options: dict[str, Any]) -> Items:
    if task not in TASKS:
        raise ValueError(f"there is no task {task!r}; there are {', '.join(TASKS)}")
    if task == "rerank" and options.get("top_k") is not None:
        raise TypeError("each text gets its score, so top_k does not apply")
    if task == "rerank" and options.get("query") is None:
        return _Pairs(task)
    return _Recordings(task) if task == "transcribe" else Items(task)


def wav_of(samples: bytes, rate: int) -> bytes:
    """A WAV file of one channel of 16-bit samples."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples)
    return file.getvalue()


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2


def _chunks_by_text(result: results.EmbedChunksResult, count: int) -> list[Any]:
    """For each text, the result that it would have had alone."""
    starts = np.searchsorted([span.index for span in result.spans], range(count + 1))
    return [
        replace(
            result,
            vectors=result.vectors[own],
            spans=[results.Span(0, span.start, span.end) for span in result.spans[own]],
            tokens=result.tokens[own],
        )
        for own in map(slice, starts, starts[1:])
    ]


_VALUES: dict[str, Callable[[Any], Sequence[Any]]] = {
    "embed": attrgetter("vectors"),
    "tokenize": attrgetter("ids"),
    "encode": results.EncodeResult.split,
    "rerank": lambda result: [x.score for x in sorted(result.ranking, key=attrgetter("index"))],
    "classify": attrgetter("labels"),
    "tag": attrgetter("entities"),
    "embed_sparse": attrgetter("vectors"),
    "embed_tokens": results.EmbedTokensResult.split,
    "generate": attrgetter("texts"),
    "transcribe": lambda result: [result],
}
