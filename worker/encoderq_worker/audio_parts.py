"""Takes apart audio files that were joined end to end, as `cat` or a stream's recorder does.

FFmpeg would stop in silence after the first of some kinds, and take the others for damaged.
"""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

from encoderq_worker.errors import Fault

_MOST_PARTS = 1000
_MOST_BOXES = 100_000
_ID3_FLAGS = bytes(range(0, 256, 16))
_ID3 = re.compile(rb"ID3[\x02-\x04]\0[%s]([\0-\x7f]{4})" % re.escape(_ID3_FLAGS))
_MPEG_FRAME = re.compile(rb"\0*+\xff[\xe0-\xff]")
_FIRST_OGG_PAGE = re.compile(rb"OggS\0\x02\0{8}.{12}(.)", re.DOTALL)


def split(file: bytes) -> list[bytes]:
    starts = list(islice(_later_starts(file), _MOST_PARTS))
    if len(starts) == _MOST_PARTS:
        raise Fault("too_large", f"audio is more than {_MOST_PARTS} files joined")
    return [file[start:end] for start, end in pairwise([0, *starts, len(file)])]


def after_id3(file: bytes, start: int = 0) -> int:
    """Where the ID3 tags at `start` end, or `start` if none is there."""
    while tag := _ID3.match(file, start):
        start = tag.end() + sum(byte << 7 * place for place, byte in enumerate(tag[1][::-1]))
    return start


def _later_starts(file: bytes) -> Iterator[int]:
    if file.startswith((b"RIFF", b"FORM")):
        return _chunk_starts(file)
    if file.startswith(b"OggS"):
        return _ogg_starts(file)
    if file.startswith(b"ftyp", 4):
        return _mp4_starts(file)
    return _tag_starts(file) if _MPEG_FRAME.match(file, after_id3(file)) else iter(())


def _chunk_starts(file: bytes) -> Iterator[int]:
    """A WAV or an AIFF is one chunk, which not every writer pads."""
    name, end = file[:4], 0
    while True:
        end += 8 + int.from_bytes(file[end + 4 : end + 8], "little" if name == b"RIFF" else "big")
        if (end := file.find(name, end, end + 5)) < 0:
            return
        yield end


def _ogg_starts(file: bytes) -> Iterator[int]:
    """Streams that play together have their first pages side by side."""
    end = 0
    for page in _FIRST_OGG_PAGE.finditer(file):
        if page.start() > end:
            yield page.start()
        sizes = file[page.end() : page.end() + ord(page[1])]
        end = page.end() + len(sizes) + sum(sizes)


def _mp4_starts(file: bytes) -> Iterator[int]:
    start = 0
    for _ in range(_MOST_BOXES):
        size = int.from_bytes(file[start : start + 4])
        size = int.from_bytes(file[start + 8 : start + 16]) if size == 1 else size
        if size < 8 or (start := start + size) >= len(file):
            return
        if file.startswith(b"ftyp", start + 4):
            yield start


def _tag_starts(file: bytes) -> Iterator[int]:
    """Of the ID3 tags that come before frames of MP3 or AAC, but for the first."""
    place = after_id3(file)
    while tag := _ID3.search(file, place):
        place = after_id3(file, tag.start())
        if _MPEG_FRAME.match(file, place):
            yield tag.start()
