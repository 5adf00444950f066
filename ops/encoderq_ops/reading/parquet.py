"""Parquet. Its rows are counted from 1, as lines are."""

import math
import tempfile
from collections.abc import Callable, Iterator
from itertools import repeat
from types import ModuleType
from typing import Any

from encoderq import EncoderqError
from encoderq_ops.reading.rows import (
    KEPT_FLAGS,
    ArrowRows,
    Failure,
    Id,
    InputLayout,
    Row,
    UnreadableFile,
    first_step,
    place_of,
    whole_again,
)
from encoderq_ops.reading.source import InputFile

MAGIC = b"PAR1"
_ROWS_A_READ, _BYTES_A_READ = 2048, 1 << 23

#: Is given the kept columns with no rows.
OnTypes = Callable[[dict[str, Any]], None]


def arrow() -> ModuleType:
    try:
        import pyarrow.fs
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise EncoderqError(
            "Parquet and object stores need pyarrow: install encoderq's parquet extra"
        ) from None
    module: ModuleType = pyarrow
    return module


def read(source: InputFile, layout: InputLayout, on_types: OnTypes) -> Iterator[Row]:
    pa, file = arrow(), source.file
    if source.is_packed or source.size is None:
        # Its index is at its end.
        file = source.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.writelines(source.chunks())
    try:
        table = pa.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from _rows(table, source, layout, on_types)
    except pa.ArrowException as error:
        raise UnreadableFile(f"it is not whole Parquet: {error}") from error


def _rows(table: Any, source: InputFile, layout: InputLayout, on_types: OnTypes) -> Iterator[Row]:
    schema, rows = table.schema_arrow, table.metadata.num_rows
    if not schema.names and not rows:  # as pandas saves an empty frame
        return
    text = _path(schema, layout.text_column, "--column")
    id_path = _path(schema, layout.id_column, "--id-column") if layout.id_column else None
    kept = {name: _path(schema, name, KEPT_FLAGS) for name in layout.keep}
    empty = arrow().record_batch([arrow().nulls(0, each.type) for each in schema], schema=schema)
    on_types({name: _column(empty, path) for name, path in kept.items()})
    kind = _column(empty, text).type
    is_text = not kind.num_fields and any(x in str(kind) for x in ("string", "binary", "null"))
    if rows and not is_text:
        way_out = ", or name a field of it after a dot" if kind.num_fields else ""
        raise UnreadableFile(f"{'.'.join(text)!r} holds {kind}, not text (see --column{way_out})")
    columns = list({".".join(path) for path in (text, id_path or text, *kept.values())})
    line = 0
    for batch in table.iter_batches(_rows_a_read(table), columns=columns, use_threads=False):
        source.check_unchanged()
        source.count_lines(len(batch))
        source.fraction = source.lines / rows
        beside: Iterator[Any] = repeat(None)
        if id_path:
            beside = _ids(_column(batch, id_path), ".".join(id_path))
        elif kept:
            beside = repeat(ArrowRows(line + 1, {x: _column(batch, kept[x]) for x in kept}))
        for name, value in zip(beside, _texts(_column(batch, text)), strict=False):
            line += 1
            yield line, name, value if type(value) is str else _unusual(value)


def _rows_a_read(table: Any) -> int:
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    row_bytes = max((x.total_byte_size // x.num_rows for x in groups if x.num_rows), default=0)
    return int(min(_BYTES_A_READ // (row_bytes + 1) + 1, _ROWS_A_READ))


def _path(fields: Any, wanted: str, flag: str) -> list[str]:
    """The names that lead to a column, or to a field of a struct."""
    names = [field.name for field in fields]
    name, rest = first_step(names, wanted)
    field = fields[place_of(names, name, flag)]
    if rest and not arrow().types.is_struct(field.type):
        raise UnreadableFile(f"{name!r} holds {field.type}, which has no field {rest!r}")
    return [field.name, *(_path(field.type, rest, flag) if rest else [])]


def _column(batch: Any, path: list[str]) -> Any:
    column = batch[path[0]]
    for name in path[1:]:  # flattened, a field is null where its struct is
        column = column.flatten()[column.type.get_field_index(name)]
    return column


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
