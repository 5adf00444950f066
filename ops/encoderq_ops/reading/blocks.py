"""A file's rows in blocks of bounded size, with the columns that are kept beside the texts."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from encoderq_ops.reading.reader import Reader
from encoderq_ops.reading.rows import ArrowRows, Failure, Row


class Block(NamedTuple):
    lines: Sequence[int]
    texts: Sequence[str | Failure]
    #: By name: a list, or from Parquet an Arrow array.
    kept: dict[str, Any]
    #: Whether those are from a table, and so strings even if no row shows it.
    has_only_strings: bool = False

    def values_of(self, name: str) -> Any:
        column = self.kept[name]
        return column if isinstance(column, list) else column.to_pylist()


def blocks(reader: Reader, most_rows: int, most_chars: int) -> Iterator[Block]:
    """There is at least one. Where they end depends on the file alone."""
    rows, chars, is_first = list[Row](), 0, True
    for row in reader:
        is_apart = rows and type(row[1]) is ArrowRows and row[1] is not rows[0][1]
        if is_apart or len(rows) == most_rows or chars >= most_chars:
            yield _block(rows, reader)
            rows, chars, is_first = [], 0, False
        rows.append(row)
        chars += len(row[2])
    if rows or is_first:
        yield _block(rows, reader)


def _block(rows: list[Row], reader: Reader) -> Block:
    names, is_table = reader.layout.keep, reader.layout.input_format in ("csv", "tsv")
    if not rows:
        return Block([], [], reader.no_kept or {name: [] for name in names}, is_table)
    lines, kept, texts = zip(*rows, strict=True)
    if isinstance(first := kept[0], ArrowRows):
        start = lines[0] - first.line
        return Block(lines, texts, {x: first.columns[x].slice(start, len(lines)) for x in names})
    columns = {name: [row and row[n] for row in kept] for n, name in enumerate(names)}
    return Block(lines, texts, columns, is_table)
