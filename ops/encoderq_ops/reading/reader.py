"""`Reader`: chooses the format, and treats the rows of all formats alike."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from typing_extensions import Self

from encoderq_ops.reading import json_lines, parquet, table
from encoderq_ops.reading.lines import decode, split_lines, whole_text
from encoderq_ops.reading.rows import (
    BLANK,
    DEFAULT_COLUMN,
    KEPT_FLAGS,
    Failure,
    Format,
    InputLayout,
    Notes,
    Row,
    UnreadableFile,
)
from encoderq_ops.reading.source import STANDARD_INPUT, InputFile

FORMATS: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_HEAD_LINES = 200
_EMPTY = Failure("no_text", "the text is empty")


class Reader:
    """Gives a file's rows, once. Texts come without the white space around them, by default.

    Raises:
        UnreadableFile: At any point, if the file as a whole cannot be trusted.
    """

    def __init__(
        self, path: Path, layout: InputLayout, file: BinaryIO | None = None, name: str = ""
    ) -> None:
        """Open `path`, or take it as `file`. Messages call it `name`, if that is given."""
        self.name = name or ("standard input" if path == STANDARD_INPUT else str(path))
        #: For Parquet, once reading has begun: the kept columns with no rows, for their types.
        self.no_kept: dict[str, Any] = {}
        self.notes = Notes()
        named = FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
        self.layout = replace(layout, input_format=layout.input_format or named)
        with self._explained():
            self.source = InputFile(path, file)

    def __iter__(self) -> Iterator[Row]:
        wants_id, has_rows = self.layout.id_column is not None, False
        keeps_space = self.layout.keeps_space
        with self._explained(), self._blaming_a_change():
            for line, name, given in self._rows():
                text = given
                if isinstance(text, str):
                    bare = text.strip()
                    text = (text if keeps_space else bare) if bare else _EMPTY
                    if wants_id and (name is None or name == ""):
                        text = Failure("no_id", "the id is missing")
                elif text is BLANK and not self.layout.keep_blank_rows:
                    self.notes.add("blank rows that were left out (see --keep-blank-rows)", line)
                    continue
                has_rows = True
                yield line, name, text
            if not has_rows and not self.layout.may_be_empty:
                raise UnreadableFile("it holds no text")

    def check_unchanged(self) -> None:
        with self._explained():
            self.source.check_unchanged()

    def fraction_at(self, line: int) -> float | None:
        """About how far into the input a row is, from 0 to 1. The reading itself is ahead of it."""
        source = self.source
        return source.fraction and source.fraction * line / source.lines

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.source.close()

    def _rows(self) -> Iterator[Row]:
        layout, kind = self.layout, self.layout.input_format
        if not self.source.head:
            return iter(())
        if kind == "parquet" or (
            kind is None and self.source.head.startswith(parquet.MAGIC + b"\x15")
        ):
            return parquet.read(self.source, layout, self.no_kept.update)
        texts = decode(self.source.chunks(), layout.encoding, self.notes)
        if kind == "document":
            return self._document(texts)
        lines = split_lines(texts, self.notes, self.source.count_lines)
        head = list(islice(lines, _HEAD_LINES))
        if layout.may_be_empty and len(head) < _HEAD_LINES and not any(map(str.strip, head)):
            return iter(())
        match kind or self._guess(head):
            case "jsonl":
                return json_lines.read(head, lines, layout)
            case "csv" | "tsv":
                return table.read(head, lines, layout, self.notes)
        self._refuse_columns()
        numbered = enumerate(chain(head, lines), 1)
        return ((n, None, line if line.strip() else BLANK) for n, line in numbered)

    def _document(self, texts: Iterator[str]) -> Iterator[Row]:
        self._refuse_columns()
        self.source.count_lines(1)
        if (text := whole_text(texts)).strip():
            yield 1, None, text

    def _refuse_columns(self) -> None:
        if self.layout.names_columns:
            flags = KEPT_FLAGS if self.layout.keep else "--column and --id-column"
            raise UnreadableFile(f"plain text has no columns; leave out {flags}")

    def _guess(self, head: list[str]) -> Format:
        layout = self.layout
        if json_lines.looks_like(head):
            self.notes.add("it was read as JSON Lines (see --input-format)")
            return "jsonl"
        has_columns = layout.names_columns or layout.delimiter
        if has_columns or table.looks_like(head, layout):
            self.notes.add("it was read as a table (see --input-format)")
            return "csv"
        if not self.name.lower().removesuffix(".gz").endswith(".txt"):
            self.notes.add("each line was read as one text (see --input-format)")
        return "text"

    @contextmanager
    def _blaming_a_change(self) -> Iterator[None]:
        """Report a changed file as that, and not as a broken archive or table."""
        try:
            yield
        except (UnreadableFile, UnicodeError, OSError, EOFError, zlib.error):
            self.source.check_unchanged()
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            cause = getattr(error, "reason", error)
            raise UnreadableFile(f"cannot decode {self.name}: {cause} (see --encoding)") from None
        except (UnreadableFile, OSError, EOFError, zlib.error) as error:
            raise UnreadableFile(f"cannot read {self.name}: {error}") from error


__all__ = ["UnreadableFile", "read_texts"]


def read_texts(path: Path, column: str = DEFAULT_COLUMN) -> list[str]:
    """Read all texts of any file that `encoderq embed` takes. A row that fails stops it."""
    texts = []
    with Reader(path, InputLayout(column=None if column == DEFAULT_COLUMN else column)) as reader:
        for line, _, text in reader:
            if not isinstance(text, str):
                raise UnreadableFile(f"{path}, line {line}: {text.message}")
            texts.append(text)
    return texts
