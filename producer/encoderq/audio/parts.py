"""Takes apart audio files that were joined end to end, as `cat` or a stream's recorder does.

FFmpeg would stop in silence after the first of some kinds, and take the others for damaged.
"""

import re
from collections.abc import Iterator

from encoderq.errors import RequestError
from encoderq.file_slice import FileSlice

_MOST_PARTS = 1000
_MOST_BOXES = 100_000
_LONGEST_SIGNATURE, _MOST_PADDING, _BYTES_A_SEARCH = 32, 1 << 14, 1 << 16
# Video is not searched for a next file, which would take as long as decoding its sound.
_VIDEO = re.compile(rb"G.{187}G.{187}G|.{4}G.{191}G.{191}G|FLV\x01|\0\0\x01\xba|0&\xb2u", re.DOTALL)
_MATROSKA, _MOST_SEARCHED = b"\x1aE\xdf\xa3", 1 << 27
_ID3_FLAGS = bytes(range(0, 256, 16))
_ID3 = re.compile(rb"ID3[\x02-\x04]\0[%s]([\0-\x7f]{4})" % re.escape(_ID3_FLAGS))
_MPEG_FRAME = re.compile(rb"\0*\xff[\xe0-\xff]")
_AAC_FRAME = re.compile(rb"\0*\xff[\xf0\xf1\xf8\xf9]")
_FIRST_OGG_PAGE = re.compile(rb"OggS\0\x02\0{8}.{12}(.)", re.DOTALL)
# Those that no sound holds by chance, and no other container holds in its headers.
_SIGNATURE = re.compile(
    b"|".join([rb"RIFF.{4}WAVE", rb"FORM.{4}AIF[FC]", _FIRST_OGG_PAGE.pattern, _ID3.pattern]),
    re.DOTALL,
)
_OTHER_SIGNATURE = re.compile(rb"fLaC[\0\x80]\0\0\x22|\x1aE\xdf\xa3|\0\0\0.ftyp", re.DOTALL)


def split(file: FileSlice) -> list[FileSlice]:
    parts, start = list[FileSlice](), 0
    while not parts or start < file.size:
        if len(parts) == _MOST_PARTS:
            raise RequestError(f"audio is more than {_MOST_PARTS} files joined", "too_large")
        end = _end_of_part(file, after_id3(file, start))
        parts.append(file.part(start, end))
        start = end
    return parts


def after_id3(file: FileSlice, start: int = 0) -> int:
    """Where the ID3 tags at `start` end, or `start` if none is there."""
    while tag := _ID3.match(file.at(start, _LONGEST_SIGNATURE)):
        start += tag.end() + sum(byte << 7 * place for place, byte in enumerate(tag[1][::-1]))
    return start


def _end_of_part(file: FileSlice, start: int) -> int:
    """Where the next file starts, after the one whose tags end at `start`."""
    head = file.at(start, _MOST_PADDING)
    if head.startswith((b"RIFF", b"FORM")):
        # A WAV or an AIFF is one chunk, which not every writer pads.
        end = start + 8 + int.from_bytes(head[4:8], "little" if head[0] == ord("R") else "big")
        return next((at for at in (end, end + 1) if _starts_a_file(file, at)), file.size)
    if head.startswith(b"ftyp", 4):
        return _end_of_boxes(file, start)
    if _VIDEO.match(head) or (head.startswith(_MATROSKA) and file.size > _MOST_SEARCHED):
        return file.size
    # FFmpeg itself reads past the tags between AAC's frames, which HLS puts before each segment.
    is_aac = _AAC_FRAME.match(head)
    # Ogg streams that play together have their first pages side by side.
    while page := _FIRST_OGG_PAGE.match(file.at(start, _LONGEST_SIGNATURE)):
        sizes = file.at(start + page.end(), ord(page[1]))
        start += page.end() + len(sizes) + sum(sizes)
    for found in _signatures(file, start):
        if found >= start:
            start = after_id3(file, found)
            is_segment = is_aac and _AAC_FRAME.match(file.at(start, _MOST_PADDING))
            if _starts_a_file(file, found) and not is_segment:
                return found
    return file.size


def _signatures(file: FileSlice, start: int) -> Iterator[int]:
    for first in range(start, file.size, _BYTES_A_SEARCH):
        for found in _SIGNATURE.finditer(file.at(first, _BYTES_A_SEARCH + _LONGEST_SIGNATURE)):
            if found.start() < _BYTES_A_SEARCH:
                yield first + found.start()


def _end_of_boxes(file: FileSlice, start: int) -> int:
    for _ in range(_MOST_BOXES):
        header = file.at(start, 16)
        size = int.from_bytes(header[:4], "big")
        size = int.from_bytes(header[8:], "big") if size == 1 else size
        if size < 8 or (start := start + size) >= file.size:
            break
        if _starts_a_file(file, start):
            return start
    return file.size


def _starts_a_file(file: FileSlice, start: int) -> bool:
    """A frame of MP3 or AAC counts only after a tag, since any two bytes can look like one."""
    body = after_id3(file, start)
    head = file.at(body, _MOST_PADDING if body > start else _LONGEST_SIGNATURE)
    is_tagged_mpeg = body > start and _MPEG_FRAME.match(head)
    return bool(is_tagged_mpeg or _SIGNATURE.match(head) or _OTHER_SIGNATURE.match(head))
