"""All the texts of a file at once, for benchmarks and checks."""

from pathlib import Path

from encoderq_ops.reading.reader import Reader
from encoderq_ops.reading.rows import DEFAULT_COLUMN, Layout, UnreadableFile

__all__ = ["UnreadableFile", "read_texts"]


def read_texts(path: Path, column: str = DEFAULT_COLUMN) -> list[str]:
    """It takes what `encoderq embed` does, but a row that fails stops it."""
    texts = []
    with Reader(path, Layout(column=None if column == DEFAULT_COLUMN else column)) as reader:
        for line, _, text in reader:
            if not isinstance(text, str):
                raise UnreadableFile(f"{path}, line {line}: {text.message}")
            texts.append(text)
    return texts
