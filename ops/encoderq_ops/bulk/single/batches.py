"""Cuts rows into batches, and keeps a digest of all the rows so far."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import orjson

from encoderq.items import BATCH_CHARS
from encoderq_ops.bulk.json_text import json_line
from encoderq_ops.bulk.single.checkpoint import CannotResume, Checkpoint
from encoderq_ops.reading.rows import Failure, Id, Row


@dataclass(slots=True)
class Batch:
    """The rows of one request. One that has failed already is an empty text, to keep its place."""

    lines: Sequence[int]
    ids: Sequence[Id]
    id_lines: bytes
    texts: list[str]
    failures: dict[int, Failure]
    digest: tuple[int, int]


def skip_done(rows: Iterator[Row], done: Checkpoint, size: int, has_ids: bool) -> None:
    digest, count = (0, 0), 0
    for batch in cut(islice(rows, done.rows), size, has_ids, digest, lambda: BATCH_CHARS):
        digest, count = batch.digest, count + len(batch.texts)
    if (count, digest) != (done.rows, done.digest):
        raise CannotResume(f"the input's first {done.rows:,} rows are not those that were embedded")


def cut(
    rows: Iterable[Row],
    size: int,
    has_ids: bool,
    digest: tuple[int, int],
    most_chars: Callable[[], int],
) -> Iterator[Batch]:
    for group in _groups(rows, size, most_chars):
        lines, ids, given = zip(*group, strict=True)
        texts, failures = list(given), {}
        if Failure in set(map(type, texts)):
            failures = {n: text for n, text in enumerate(texts) if isinstance(text, Failure)}
            texts = ["" if n in failures else text for n, text in enumerate(texts)]
        id_lines = _id_lines(ids) if has_ids else b""
        digest = (zlib.crc32(_joined(texts), digest[0]), zlib.crc32(id_lines, digest[1]))
        yield Batch(lines, ids, id_lines, texts, failures, digest)


def _id_lines(ids: Sequence[Id]) -> bytes:
    try:
        return b"\n".join([*map(orjson.dumps, ids), b""])
    except TypeError:
        return b"".join(map(json_line, ids))


def _joined(texts: list[str]) -> bytes:
    """Join texts with a byte that UTF-8 never uses, so that where batches end does not matter."""
    try:
        encoded = list(map(str.encode, texts))
    except UnicodeError:
        encoded = [text.encode(errors="surrogatepass") for text in texts]
    return b"\xff".join([*encoded, b""])


def _groups(rows: Iterable[Row], size: int, most_chars: Callable[[], int]) -> Iterator[list[Row]]:
    group, chars, most = [], 0, most_chars()
    for row in rows:
        group.append(row)
        chars += len(row[2])
        if len(group) == size or chars >= most:
            yield group
            group, chars, most = [], 0, most_chars()
    if group:
        yield group
