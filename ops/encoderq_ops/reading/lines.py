"""Bytes as lines of text. Form feeds and the like stay in a line, unlike in `splitlines`."""

import codecs
import re
from collections.abc import Callable, Iterator

import charset_normalizer

from encoderq_ops.reading.rows import Notes, UnreadableFile
from encoderq_ops.reading.source import CHUNK_BYTES

_ENCODINGS = ["ascii", "utf_8", "cp1252"]
_ENCODINGS += [f"utf_{bits}{order}" for bits in (16, 32) for order in ("", "_le", "_be")]
_LONGEST_LINE_CHARS = 1 << 26
_WINDOWS_END = re.compile(r"\r+\n")
_ANY_END = re.compile(r"\r+\n|\r|\n")
_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"


def decode(chunks: Iterator[bytes], encoding: str | None, notes: Notes) -> Iterator[str]:
    """Decode a file's chunks. A bad byte becomes a lone surrogate, so that only its row fails."""
    decoder = codecs.getincrementaldecoder(encoding or "ascii")("surrogateescape")
    is_settled = encoding is not None
    for number, chunk in enumerate(chunks):
        # While all is ASCII there is nothing to choose by, and no need to.
        if not is_settled and not (number and chunk.isascii()):
            found = charset_normalizer.from_bytes(
                _whole_characters(chunk), cp_isolation=_ENCODINGS, preemptive_behaviour=False
            ).best()
            if found is None:
                raise UnreadableFile(
                    "it does not look like text in UTF-8, UTF-16, UTF-32 or Windows-1252; save it "
                    "as UTF-8, or name its encoding with --encoding"
                )
            encoding = found.encoding.replace("ascii", "utf_8")
            decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
            is_settled = encoding != "utf_8" or not chunk.isascii()
            if encoding != "utf_8" and not found.bom:
                name = encoding.upper().replace("_", "-").replace("CP", "Windows-")
                notes.add(f"it is not UTF-8, and was read as {name} (see --encoding)")
        yield decoder.decode(chunk)
    yield decoder.decode(b"", final=True)


def _whole_characters(chunk: bytes) -> bytes:
    """Drop what may be half a character from a full chunk's end, keeping UTF-16 aligned."""
    ends = range(len(chunk), 0, -4) if len(chunk) == CHUNK_BYTES else ()
    return chunk[: next((end for end in ends if chunk[end - 2 : end].isascii()), None)]


def whole_text(texts: Iterator[str]) -> str:
    """A file as one text, with its line ends as they are."""
    parts, chars = [], 0
    for text in texts:
        parts.append(text)
        if (chars := chars + len(text)) > _LONGEST_LINE_CHARS:
            raise UnreadableFile(f"it is over {_LONGEST_LINE_CHARS:,} characters long")
    return "".join(parts).removeprefix(_MARK)


def split_lines(
    texts: Iterator[str], notes: Notes, on_split: Callable[[int], None] = lambda _lines: None
) -> Iterator[str]:
    """Give the lines. `on_split` is told how many each text has added, before they are given."""
    for lines in _lists_of_lines(texts, notes):
        on_split(len(lines))
        yield from lines


def _lists_of_lines(texts: Iterator[str], notes: Notes) -> Iterator[list[str]]:
    rest, done, is_old_mac = "", 0, None
    for text in texts:
        whole = rest + text
        if is_old_mac is None and (ends := _ANY_END.findall(whole.rstrip("\r"))):
            is_old_mac = 2 * ends.count("\r") > len(ends)
        # The line feed that belongs to these may be in the next chunk.
        body = whole.rstrip("\r")
        returns = whole[len(body) :]
        if "\r" in body:
            body = _WINDOWS_END.sub("\n", body) if "\r\r" in body else body.replace("\r\n", "\n")
            body = body.replace("\r", "\n") if is_old_mac else body
        *lines, rest = body.split("\n")
        rest += returns
        if len(rest) > _LONGEST_LINE_CHARS:
            raise UnreadableFile(f"line {done + 1} is over {_LONGEST_LINE_CHARS:,} characters long")
        yield _tidy(lines, done, notes) if "\r" in body or _MARK in body else lines
        done += len(lines)
    if rest := rest.rstrip("\r" + _DOS_END_OF_FILE):
        yield _tidy([rest], done, notes)


def _tidy(lines: list[str], done: int, notes: Notes) -> list[str]:
    """Files that were joined have a mark at each seam. A stray return would shift all below it."""
    for number, line in enumerate(lines, done + 1):
        if "\r" in line:
            notes.add("lines in which a carriage return was read as a space", number)
    return [line.lstrip(_MARK).replace("\r", " ") for line in lines]
