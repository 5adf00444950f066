"""A task on text, over the rows of one input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from encoderq import RequestError
from encoderq.items import BATCH_CHARS
from encoderq.window import Piece
from encoderq_ops.bulk.folder.job import Batch, InputJob
from encoderq_ops.bulk.folder.results import Answered, columns_of
from encoderq_ops.bulk.sending import LEAST_CHARS
from encoderq_ops.reading.blocks import Block, blocks
from encoderq_ops.reading.reader import Reader
from encoderq_ops.reading.rows import Failure

# A block is written at once, as a row group. These bound its memory.
_BLOCK_ROWS = 2048
_BLOCK_CHARS = 1 << 22
_BLOCK_CHARS_FOR_TOKENS = 1 << 18


@dataclass
class _OpenBlock:
    """A block whose results are coming in. Rows are named by their places in it."""

    block: Block
    failures: dict[int, Failure]
    pieces: list[Piece] = field(default_factory=list)


class TextJob(InputJob):
    _rows_written = 0

    def _batches(self) -> Iterator[Batch]:
        plan, location = self._plan, self._source.location
        chars = _BLOCK_CHARS_FOR_TOKENS if plan.task == "embed_tokens" else _BLOCK_CHARS
        with (
            location.reading() as file,
            Reader(Path(location.path), plan.layout, file, str(location)) as reader,
        ):
            for block in blocks(reader, _BLOCK_ROWS, chars):
                items = self._items(block)
                failures = {n: x for n, x in enumerate(items) if type(x) is Failure}
                opened = _OpenBlock(block, failures)
                for places, size in self._cut(items):
                    fraction = reader.fraction_at(block.lines[places[-1]]) or 0.0
                    accept = partial(self._accept, opened, places, size, fraction)
                    yield accept, [items[n] for n in places]
                yield partial(self._close, opened), []
            reader.check_unchanged()
            self.report.notes = reader.notes.sentences()

    def _items(self, block: Block) -> Sequence[Any]:
        """For each row, what is sent, or why nothing is."""
        if (name := self._plan.query_column) is None:
            return block.texts
        no_query = Failure("no_query", f"there is no text in {name!r}")
        queries = (x.strip() if isinstance(x, str) else "" for x in block.values_of(name))
        return [
            text if type(text) is Failure else (query, text) if query else no_query
            for query, text in zip(queries, block.texts, strict=True)
        ]

    def _cut(self, items: Sequence[Any]) -> Iterator[tuple[list[int], int]]:
        """The places of each request's items, and their number of characters."""
        kind, most_items = self._plan.items, self._plan.batch_size
        has_pairs = self._plan.query_column is not None
        size_of = kind.size if has_pairs else len
        places, size, most = list[int](), 0, 0
        for place, item in enumerate(items):
            if type(item) is Failure:
                continue
            if places and (
                size >= most
                or len(places) == most_items
                or (has_pairs and not kind.may_share(items[places[0]], item))
            ):
                yield places, size
                places, size = [], 0
            if not places:
                most = self._pace.size(LEAST_CHARS, BATCH_CHARS)
            places.append(place)
            size += size_of(item)
        if places:
            yield places, size

    def _accept(
        self, opened: _OpenBlock, places: list[int], size: int, fraction: float, pieces: list[Piece]
    ) -> None:
        first, report = 0, self.report
        for piece in pieces:
            if isinstance(outcome := piece.outcome, RequestError):
                opened.failures[places[first]] = Failure(outcome.code, outcome.message)
            else:
                opened.pieces.append(piece)
                self._first = self._first or outcome
                report.truncated += sum(getattr(outcome, "truncated", ()))
            first += piece.size
        self._pace.note(size)
        report.done, report.fraction = report.done + len(places), fraction

    def _close(self, opened: _OpenBlock, _pieces: list[Piece]) -> None:
        block, first, plan = opened.block, self._rows_written, self._plan
        if self.report.error:
            return
        answered = Answered(block, first, opened.failures.keys(), opened.pieces, plan)
        self._write(columns_of(answered))
        for place, why in sorted(opened.failures.items()):
            self._list_failure({"row": first + place, "line": block.lines[place], **why._asdict()})
        self._rows_written += len(block.lines)
        self.report.done = self._rows_written
