"""The output formats, which are written a block at a time. docs/bulk.md fixes what each holds."""

import json
import shutil
import struct
import tempfile
from abc import ABC, abstractmethod
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from encoderq import subtitles
from encoderq_ops.bulk.columns import Columns, Vectors, as_strings
from encoderq_ops.bulk.json_text import json_line
from encoderq_ops.reading.parquet import arrow

NPY_HEADER_BYTES = 128


class Writer(ABC):
    """Writes one block or more into a file that it can also read.

    Attributes:
        about: What made the results, for a format that can record it. Set it before a block.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.about: dict[str, Any] = {}

    @abstractmethod
    def write(self, columns: Columns) -> None: ...

    def close(self) -> None:  # noqa: B027 (most formats have no end of their own)
        """Complete the file, and leave it open."""


def provenance(task: str, result: Any, options: dict[str, Any]) -> dict[str, Any]:
    """A writer's `about`, from one of the results."""
    answerer = {name: getattr(result, name) for name in ("model", "revision", "precision")}
    given = {name: value for name, value in options.items() if value is not None}
    return {"task": task, **answerer, "options": given}


class _JsonLines(Writer):
    def write(self, columns: Columns) -> None:
        rows = zip(*(column.to_json() for column in columns.values()), strict=True)
        self._file.writelines(json_line(dict(zip(columns, row, strict=True))) for row in rows)


class _Parquet(Writer):
    """A column of JSON's values shows its type bit by bit. If that widens, the file is redone."""

    _writer: Any = None

    def write(self, columns: Columns) -> None:
        pa = arrow()
        about = {"encoderq": json.dumps(self.about)} if self.about else None
        table = pa.table({name: each.to_arrow() for name, each in columns.items()}, metadata=about)
        # Vectors do not compress, and looking for repeats in them takes most of the time.
        self._plain = [name for name, each in columns.items() if not isinstance(each, Vectors)]
        self._has_vectors = len(self._plain) < len(columns)
        if self._writer is None:
            self._open(table.schema)
        elif table.schema != (schema := self._writer.schema):
            fields = map(_wider, schema, table.schema)
            if (wider := pa.schema(fields, schema.metadata)) != schema:
                self._redo(wider)
        self._append(table)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _open(self, schema: Any) -> None:
        self._writer = arrow().parquet.ParquetWriter(
            self._file,
            schema,
            compression="none" if self._has_vectors else "snappy",
            use_dictionary=not self._has_vectors,
            write_statistics=self._plain,
        )

    def _append(self, table: Any) -> None:
        schema = self._writer.schema
        columns = [*map(_cast, table.columns, schema.types)]
        self._writer.write_table(arrow().table(columns, schema=schema))

    def _redo(self, schema: Any) -> None:
        self.close()
        with tempfile.TemporaryFile() as copy:
            self._file.seek(0)
            shutil.copyfileobj(self._file, copy)
            self._file.seek(0)
            self._file.truncate()
            self._open(schema)
            written = arrow().parquet.ParquetFile(copy)
            for number in range(written.num_row_groups):
                self._append(written.read_row_group(number))


def _wider(old: Any, new: Any) -> Any:
    """The field that holds the values of both: at worst, as strings."""
    pa = arrow()
    try:
        both = [pa.schema([old]), pa.schema([new])]
        return pa.unify_schemas(both, promote_options="permissive").field(0)
    except pa.ArrowException:
        return old.with_type(pa.string())


def _cast(column: Any, kind: Any) -> Any:
    if column.type == kind:
        return column
    values = column.to_pylist()
    return as_strings(values) if kind == "string" else arrow().array(values, kind)


class _Npy(Writer):
    """Holds the column `vector` alone."""

    _rows = 0

    def write(self, columns: Columns) -> None:
        column = cast(Vectors, columns["vector"])
        blank = blank_like(column.vectors)
        rows = np.tile(blank, (len(column.is_failed), 1))
        rows[~column.is_failed] = column.vectors
        self._file.seek(NPY_HEADER_BYTES + self._rows * blank.nbytes)
        self._file.write(rows.tobytes())
        self._rows += len(rows)
        self._file.seek(0)
        self._file.write(npy_header(self._rows, blank))


def blank_like(vectors: NDArray[Any]) -> NDArray[Any]:
    """What a .npy file holds for a row that failed."""
    return np.full(vectors.shape[1], np.nan if vectors.dtype.kind == "f" else 0, vectors.dtype)


def npy_header(rows: int, vector: NDArray[Any]) -> bytes:
    """A header of fixed length, so that the number of rows can be filled in later."""
    fields = {"descr": vector.dtype.str, "fortran_order": False, "shape": (rows, len(vector))}
    start = np.lib.format.magic(1, 0) + struct.pack("<H", NPY_HEADER_BYTES - 10)
    return (start + repr(fields).encode()).ljust(NPY_HEADER_BYTES - 1) + b"\n"


class _Text(Writer):
    """A line for each row: a transcript, or what was generated. A row that failed is blank."""

    def write(self, columns: Columns) -> None:
        (texts,) = (columns[name] for name in ("generated", "text") if name in columns)
        lines = (" ".join((text or "").splitlines()) + "\n" for text in texts.to_json())
        self._file.write("".join(lines).encode())


class _Srt(Writer):
    def write(self, columns: Columns) -> None:
        self._file.write(subtitles.srt(*columns["segments"].to_json()).encode())


class _Vtt(Writer):
    def write(self, columns: Columns) -> None:
        self._file.write(subtitles.vtt(*columns["segments"].to_json()).encode())


WRITERS: dict[str, type[Writer]] = {
    "parquet": _Parquet,
    "jsonl": _JsonLines,
    "npy": _Npy,
    "srt": _Srt,
    "vtt": _Vtt,
    "txt": _Text,
}
