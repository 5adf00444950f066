"""Parquet. Its rows are counted from 1, as lines are."""

import math
import tempfile
from collections.abc import Iterator
from itertools import repeat
from types import ModuleType
from typing import Any

from encoderq import EncoderqError
from encoderq_ops.reading.rows import (
    Failure,
    Id,
    InputLayout,
    Row,
    UnreadableFile,
    place_of,
    whole_again,
)
from encoderq_ops.reading.source import InputFile

MAGIC = b"PAR1"
_ROWS_A_READ = 2048


def arrow() -> ModuleType:
    try:
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise EncoderqError("Parquet needs pyarrow: install encoderq's parquet extra") from None
    module: ModuleType = pyarrow
    return module


def read(source: InputFile, layout: InputLayout) -> Iterator[Row]:
    pa, file = arrow(), source.file
    if source.is_packed or source.size is None:
        # Its index is at its end.
        file = source.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.writelines(source.chunks())
    try:
        yield from _rows(
            pa.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False), source, layout
        )
    except pa.ArrowException as error:
        raise UnreadableFile(f"it is not whole Parquet: {error}") from error


def _rows(table: Any, source: InputFile, layout: InputLayout) -> Iterator[Row]:
    names = table.schema_arrow.names
    column = names[place_of(names, layout.text_column, "--column")]
    id_column = layout.id_column and names[place_of(names, layout.id_column, "--id-column")]
    columns = list({column, id_column or column})
    kind = table.schema_arrow.field(column).type
    if kind.num_fields or not any(word in str(kind) for word in ("string", "binary", "null")):
        raise UnreadableFile(f"{column!r} holds {kind}, not text (see --column)")
    line = 0
    for batch in table.iter_batches(_ROWS_A_READ, columns=columns, use_threads=False):
        source.check_unchanged()
        source.count_lines(len(batch))
        source.fraction = source.lines / table.metadata.num_rows
        ids = _ids(batch[id_column], id_column) if id_column else repeat(None)
        for name, text in zip(ids, _texts(batch[column]), strict=False):
            line += 1
            yield line, name, text if type(text) is str else _unusual(text)


def _texts(column: Any) -> Any:
    try:
        return column.to_pylist()
    except UnicodeError:  # as bytes, only the rows at fault fail
        return column.cast("large_binary").to_pylist()


def _unusual(text: bytes | None) -> str | Failure:
    if text is None:
        return Failure("no_text", "the text is null")
    return text.decode(errors="surrogateescape")


def _ids(column: Any, name: str) -> Iterator[Id]:
    try:
        return map(_id, column.to_pylist())
    except (ValueError, OverflowError):
        raise UnreadableFile(
            f"{name!r} holds {column.type} values that cannot be ids (see --id-column)"
        ) from None


def _id(given: object) -> Id:
    if (value := whole_again(given)) is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isnan(value):
        return None
    return value.hex() if isinstance(value, bytes) else str(value)
