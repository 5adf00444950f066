"""The output formats. docs/bulk.md fixes what each holds."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import orjson
from numpy.typing import NDArray

from encoderq_ops.reading.parquet import arrow


@dataclass(frozen=True, slots=True)
class RowBlock:
    vectors: NDArray[Any]
    is_failed: NDArray[np.bool_]
    #: As lines of JSON. It is empty if the rows have no ids.
    ids: list[bytes]


# Each call starts again at the first row.
Blocks = Callable[[], Iterator[RowBlock]]


def _write_json_lines(file: BinaryIO, blocks: Blocks) -> None:
    for block in blocks():
        starts = [b'{"id":%b,' % name.rstrip() for name in block.ids] or [b"{"] * len(block.vectors)
        for start, vector, is_failed in zip(starts, block.vectors, block.is_failed, strict=True):
            numbers = orjson.dumps(None if is_failed else vector, option=orjson.OPT_SERIALIZE_NUMPY)
            file.write(b'%b"vector":%b}\n' % (start, numbers))


def _write_parquet(file: BinaryIO, blocks: Blocks) -> None:
    """Write Parquet. Ids are 64-bit integers if all of them are, and else strings."""
    try:
        _write_row_groups(file, blocks(), _integers)
    except _NotIntegers:
        file.seek(0)
        file.truncate()
        _write_row_groups(file, blocks(), _strings)


def _write_row_groups(
    file: BinaryIO, blocks: Iterator[RowBlock], as_ids: Callable[[list[Any]], Any]
) -> None:
    pa, writer = arrow(), None
    try:
        for block in blocks:
            columns = (
                {"id": as_ids(json.loads(b"[%b]" % b",".join(block.ids)))} if block.ids else {}
            )
            table = pa.table({**columns, "vector": _lists(block)})
            # Vectors do not compress, and looking for repeats in them takes most of the time.
            writer = writer or pa.parquet.ParquetWriter(
                file,
                table.schema,
                compression="none",
                use_dictionary=False,
                write_statistics=["id"],
            )
            writer.write_table(table)
    finally:
        if writer:
            writer.close()


def _lists(block: RowBlock) -> Any:
    """Vectors as lists of no fixed size: pyarrow could not always read fixed ones with nulls."""
    pa, is_failed = arrow(), block.is_failed
    ends = np.cumsum([0, *np.where(is_failed, 0, block.vectors.shape[1]).tolist()], dtype=np.int32)
    numbers = block.vectors[~is_failed] if is_failed.any() else block.vectors
    return pa.ListArray.from_arrays(ends, pa.array(numbers.ravel()), mask=pa.array(is_failed))


class _NotIntegers(Exception):
    pass


def _integers(ids: list[Any]) -> Any:
    if not all(x is None or (type(x) is int and abs(x) < 1 << 63) for x in ids):
        raise _NotIntegers
    return arrow().array(ids, "int64")


def _strings(ids: list[Any]) -> Any:
    texts = [x if x is None else str(x).encode(errors="backslashreplace") for x in ids]
    return arrow().array(texts, "string")


# The spool is a .npy file already.
WRITERS: dict[str, Callable[[BinaryIO, Blocks], None] | None] = {
    ".npy": None,
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
}
