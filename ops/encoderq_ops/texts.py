"""Reads a file of texts: one to a line, or JSON Lines, either of them gzipped or not."""

import codecs
import gzip
import json
import re
import zlib
from pathlib import Path

from encoderq import EncoderqError

_BYTE_ORDER_MARKS = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
]
_OTHER_FORMATS = {".csv", ".tsv", ".json", ".parquet", ".xlsx"}


class UnreadableFile(EncoderqError):
    """The message names the file, the line if there is one, and the way out."""


def read_texts(path: Path, column: str = "text") -> list[str]:
    """Blank lines are left out. `column` is the field to take from JSON Lines."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _OTHER_FORMATS:
        raise UnreadableFile(f"{path}: give one text to a line (.txt), or JSON Lines (.jsonl)")
    # Not `splitlines`, which also cuts at form feeds and other characters that texts may hold.
    lines = enumerate(re.split(r"\r\n|\r|\n", _decode(path).rstrip("\x1a")), 1)
    if suffix in (".jsonl", ".ndjson"):
        texts = [_field(line, column, f"{path}, line {n}") for n, line in lines if line.strip()]
    else:
        texts = [line for _, line in lines if line.strip()]
    if not texts:
        raise UnreadableFile(f"{path} holds no text")
    return texts


def _decode(path: Path) -> str:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        for marks, encoding in _BYTE_ORDER_MARKS:
            if content.startswith(marks):
                return content.decode(encoding)
        if b"\0" in content:
            raise UnreadableFile(f"{path} is not text, or is UTF-16 with no mark; save it as UTF-8")
        try:
            return content.decode()
        except UnicodeDecodeError:
            return content.decode("cp1252")
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise UnreadableFile(f"cannot read {path}: {error}") from error


def _field(line: str, column: str, where: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UnreadableFile(f"{where} is not JSON: {error}") from error
    text = record.get(column) if isinstance(record, dict) else record
    if not isinstance(text, str):
        fields = f"; its fields are {', '.join(record)}" if isinstance(record, dict) else ""
        raise UnreadableFile(f"{where} has no text in {column!r} (see --column){fields}")
    return text
