"""The columns that each task on text writes for a block of rows."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq import Entity, Label, SparseVector
from encoderq.window import Piece
from encoderq_ops.bulk.columns import ArrowValues, Column, Columns, Values, Vectors
from encoderq_ops.bulk.folder.plan import Plan
from encoderq_ops.reading.blocks import Block
from encoderq_ops.reading.parquet import arrow


@dataclass
class Answered:
    """A block of rows, with the results of those that have not failed."""

    block: Block
    #: The place of its first row in the input.
    first: int
    failed: Collection[int]
    pieces: list[Piece]
    plan: Plan

    @cached_property
    def is_failed(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.block.lines)), [*self.failed])

    def vectors(self) -> NDArray[Any]:
        parts = [piece.outcome.vectors for piece in self.pieces]
        return np.concatenate([self.plan.sample.vectors[:0], *parts])

    def joined(self, name: str) -> list[Any]:
        return [*chain.from_iterable(getattr(piece.outcome, name) for piece in self.pieces)]

    def values(self, hint: Any, found: Iterable[Any] | None = None) -> Values:
        """A value for each row: by default what `map` gives for it."""
        items = self.plan.items
        each = iter(found or chain(*(items.values(x.outcome, x.size) for x in self.pieces)))
        return Values([None if x else next(each) for x in self.is_failed.tolist()], hint)

    def kept(self, places: Sequence[int] | None = None) -> Columns:
        """The columns that are carried over: of all rows, or of those at `places`."""
        hint = str if self.block.has_only_strings else None
        return {name: _kept(self.block.kept[name], places, hint) for name in self.plan.keep}


def _kept(column: Any, places: Sequence[int] | None, hint: Any) -> Column:
    if isinstance(column, list):
        return Values(column if places is None else [column[n] for n in places], hint)
    if places is None:
        return ArrowValues(column)
    # Not by `take`, which some types lack.
    return ArrowValues(arrow().concat_arrays([column[:0], *(column.slice(n, 1) for n in places)]))


def _chunks(rows: Answered) -> Columns:
    """A row for each chunk. A row of the input that failed has none."""
    answered, first, places = np.flatnonzero(~rows.is_failed).tolist(), 0, []
    for size, result in rows.pieces:
        places += [answered[first + span.index] for span in result.spans]
        first += size
    spans, texts = rows.joined("spans"), rows.block.texts
    chunks = [texts[n][span.start : span.end] for n, span in zip(places, spans, strict=True)]
    return {
        **rows.kept(places),
        "row": Values([rows.first + place for place in places], int),
        "start": Values([span.start for span in spans], int),
        "end": Values([span.end for span in spans], int),
        "chunk": Values(chunks, str),
        "vector": Vectors(rows.vectors(), np.zeros(len(places), bool)),
    }


_COLUMNS: dict[str, Callable[[Answered], Columns]] = {
    "embed": lambda rows: {"vector": Vectors(rows.vectors(), rows.is_failed)},
    "embed_chunks": _chunks,
    "embed_sparse": lambda rows: {"vector": rows.values(SparseVector)},
    "embed_tokens": lambda rows: {
        "vectors": Vectors(rows.vectors(), rows.is_failed, rows.joined("lengths"))
    },
    "classify": lambda rows: {"labels": rows.values(list[Label])},
    "tag": lambda rows: {"entities": rows.values(list[Entity])},
    "rerank": lambda rows: {"score": rows.values(float)},
    "generate": lambda rows: {
        "generated": rows.values(str),
        "finish_reason": rows.values(str, rows.joined("finish_reasons")),
    },
}


def columns_of(rows: Answered) -> Columns:
    return rows.kept() | _COLUMNS[rows.plan.task](rows)


def own_columns(plan: Plan) -> list[str]:
    """The names of the columns that the task itself writes."""
    nothing = Answered(Block([], [], {}), 0, (), [], replace(plan, keep=()))
    return [*_COLUMNS[plan.task](nothing)]
