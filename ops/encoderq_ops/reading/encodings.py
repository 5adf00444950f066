"""Bytes as text: UTF-8, UTF-16, UTF-32 or Windows-1252, and a refusal rather than a wild guess."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

from encoderq_ops.reading.rows import Notes, UnreadableFile

_MARKS = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8"),
]
# What other code pages look like as Windows-1252: whole words of accents, letters that it hardly
# has, and signs or capitals inside a word.
_NOT_WESTERN = re.compile(
    rb"[\xa1-\xff]{3}[\x80-\xff]+|[\x81\x83\x8d\x8f\x90\x9d]|(?<=[A-Za-z])"
    rb"[\x82\x84\x86-\x89\x8b\x98\x9b\xa1-\xac\xaf-\xb3\xb6\xb8-\xbf](?=[a-z])"
    rb"|(?<=[a-z])[\x8a\x8c\x8e\x9f\xc0-\xd6\xd8-\xde](?![A-Z])"
)
_WAY_OUT = "save it as UTF-8, or name its encoding with --encoding"


def decode(chunks: Iterator[bytes], encoding: str | None, notes: Notes) -> Iterator[str]:
    """A byte that makes no sense becomes a lone surrogate, so that only its own row fails."""
    head = next(chunks, b"")
    encoding = encoding or _evident(head)
    decoder = _decoder(encoding or "utf-8")
    is_guessed = False
    for chunk in chain([head], chunks):
        # Until a byte beyond ASCII comes, there is nothing to choose by, and no need to.
        if encoding is None and not chunk.isascii():
            # A character may lie across two chunks.
            chunk += next(chunks, b"")  # noqa: PLW2901
            encoding = _guess(chunk)
            decoder = _decoder(encoding)
            if is_guessed := encoding == "cp1252":
                notes.add("it is not UTF-8, and was read as Windows-1252 (see --encoding)")
        elif is_guessed and not chunk.isascii() and _is_utf8(*_tally(chunk)):
            raise UnreadableFile(f"it starts as Windows-1252 and goes on as UTF-8; {_WAY_OUT}")
        yield decoder.decode(chunk)
    yield decoder.decode(b"", final=True)


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder(encoding)("surrogateescape")


def _evident(head: bytes) -> str | None:
    for marks, encoding in _MARKS:
        if head.startswith(marks):
            return encoding
    # UTF-16 with no mark has a zero beside each space, digit and line end, always on one side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    is_wide = max(even, odd) > len(head) / 5 or b"\n\0" in head or b"\0\n" in head
    if is_wide and len(head) % 2 == 0:
        for encoding, most, others in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
            ends = head.decode(encoding, "replace").count("\n")
            if most > 4 * others and most > len(head) / 50 and 2 * ends >= head.count(b"\n") - 1:
                return encoding
    if len(re.findall(rb"[\0-\x08\x0e-\x19]", head[:4096])) > max(len(head[:4096]) / 16, 4):
        raise UnreadableFile(f"it does not look like text; {_WAY_OUT}")
    return None


def _guess(chunk: bytes) -> str:
    characters, strays = _tally(chunk)
    if _is_utf8(characters, strays):
        return "utf-8"
    if 20 * characters > strays or 10 * sum(map(len, _NOT_WESTERN.findall(chunk))) > strays:
        raise UnreadableFile(f"it is neither all UTF-8 nor Windows-1252; {_WAY_OUT}")
    return "cp1252"


def _is_utf8(characters: int, strays: int) -> bool:
    return characters >= max(strays, 1)


def _tally(chunk: bytes) -> tuple[int, int]:
    """Beyond ASCII, the characters that are good UTF-8, and the bytes that are not."""
    text, used = codecs.utf_8_decode(chunk, "ignore", False)
    characters = len(text) - len(text.encode("ascii", "ignore"))
    # Bytes at the very end may be the start of a character, unless nothing else speaks for that.
    return characters, (used if characters else len(chunk)) - len(text.encode())
