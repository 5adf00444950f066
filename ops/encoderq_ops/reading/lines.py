"""Text as lines. Form feeds and the like stay in their line, unlike with `str.splitlines`."""

import re
from collections.abc import Callable, Iterator

from encoderq_ops.reading.rows import Notes, UnreadableFile

_LONGEST_LINE_CHARS = 1 << 26
_WINDOWS_END = re.compile(r"\r+\n")
_ANY_END = re.compile(r"\r+\n|\r|\n")
_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"


def split_lines(
    texts: Iterator[str], notes: Notes, on_split: Callable[[int], None] = lambda _lines: None
) -> Iterator[str]:
    """`on_split` is told how many lines each text has added, before they are given."""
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
