"""`Reader`: chooses the format, and treats the rows of all formats alike."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from typing_extensions import Self

from encoderq_ops.reading import json_lines, parquet, table
from encoderq_ops.reading.lines import decode, split_lines
from encoderq_ops.reading.rows import (
    BLANK,
    DEFAULT_COLUMN,
    Failure,
    Format,
    InputLayout,
    Notes,
    Row,
    UnreadableFile,
)
from encoderq_ops.reading.source import STANDARD_INPUT, InputFile

_FORMATS: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
}
_HEAD_LINES = 200


class Reader:
    """Gives a file's rows, once. Texts come without the white space around them.

    Raises:
        UnreadableFile: At any point, if the file as a whole cannot be trusted.
    """

    def __init__(self, path: Path, layout: InputLayout) -> None:
        self.name = "standard input" if path == STANDARD_INPUT else str(path)
        self.notes = Notes()
        named = _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
        self.layout = replace(layout, input_format=layout.input_format or named)
        with self._explained():
            self.source = InputFile(path)

    def __iter__(self) -> Iterator[Row]:
        wants_id, has_rows = self.layout.id_column is not None, False
        with self._explained(), self._blaming_a_change():
            for line, name, given in self._rows():
                text = given
                if isinstance(text, str):
                    text = text.strip() or Failure("no_text", "the text is empty")
                    if wants_id and (name is None or name == ""):
                        text = Failure("no_id", "the id is missing")
                elif text is BLANK and not self.layout.keep_blank_rows:
                    self.notes.add("blank rows that were left out (see --keep-blank-rows)", line)
                    continue
                has_rows = True
                yield line, name, text
            if not has_rows:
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
        if kind == "parquet" or (
            kind is None and self.source.head.startswith(parquet.MAGIC + b"\x15")
        ):
            return parquet.read(self.source, layout)
        texts = decode(self.source.chunks(), layout.encoding, self.notes)
        lines = split_lines(texts, self.notes, self.source.count_lines)
        head = list(islice(lines, _HEAD_LINES))
        match kind or self._guess(head):
            case "jsonl":
                return json_lines.read(head, lines, layout)
            case "csv" | "tsv":
                return table.read(head, lines, layout, self.notes)
        if layout.column or layout.id_column:
            raise UnreadableFile("plain text has no columns; leave out --column and --id-column")
        return ((n, None, line.strip() or BLANK) for n, line in enumerate(chain(head, lines), 1))

    def _guess(self, head: list[str]) -> Format:
        layout = self.layout
        if json_lines.looks_like(head):
            self.notes.add("it was read as JSON Lines (see --input-format)")
            return "jsonl"
        has_columns = layout.column or layout.id_column or layout.delimiter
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
