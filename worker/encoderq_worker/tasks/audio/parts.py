"""Takes apart audio files that were joined end to end, as `cat` or a stream's recorder does.

FFmpeg would stop in silence after the first of some kinds, and take the others for damaged.
"""

import re

from encoderq_worker.core.errors import RequestFailure

_MOST_PARTS = 1000
_MOST_BOXES = 100_000
_ID3_FLAGS = bytes(range(0, 256, 16))
_ID3 = re.compile(rb"ID3[\x02-\x04]\0[%s]([\0-\x7f]{4})" % re.escape(_ID3_FLAGS))
_MPEG_FRAME = re.compile(rb"\0*+\xff[\xe0-\xff]")
_AAC_FRAME = re.compile(rb"\0*+\xff[\xf0\xf1\xf8\xf9]")
_FIRST_OGG_PAGE = re.compile(rb"OggS\0\x02\0{8}.{12}(.)", re.DOTALL)
# Those that no sound holds by chance, and no other container holds in its headers.
_SIGNATURE = re.compile(
    b"|".join([rb"RIFF.{4}WAVE", rb"FORM.{4}AIF[FC]", _FIRST_OGG_PAGE.pattern, _ID3.pattern]),
    re.DOTALL,
)
_OTHER_SIGNATURE = re.compile(rb"fLaC[\0\x80]\0\0\x22|\x1aE\xdf\xa3|\0\0\0.ftyp", re.DOTALL)


def split(file: bytes) -> list[bytes]:
    parts, start = list[bytes](), 0
    while not parts or start < len(file):
        if len(parts) == _MOST_PARTS:
            raise RequestFailure("too_large", f"audio is more than {_MOST_PARTS} files joined")
        end = _end_of_part(file, after_id3(file, start))
        parts.append(file[start:end])
        start = end
    return parts


def after_id3(file: bytes, start: int = 0) -> int:
    """Where the ID3 tags at `start` end, or `start` if none is there."""
    while tag := _ID3.match(file, start):
        start = tag.end() + sum(byte << 7 * place for place, byte in enumerate(tag[1][::-1]))
    return start


def _end_of_part(file: bytes, start: int) -> int:
    """Where the next file starts, after the one whose tags end at `start`."""
    if file.startswith((b"RIFF", b"FORM"), start):
        # A WAV or an AIFF is one chunk, which not every writer pads.
        size = file[start + 4 : start + 8]
        end = start + 8 + int.from_bytes(size, "little" if file[start] == ord("R") else "big")
        return next((at for at in (end, end + 1) if _starts_a_file(file, at)), len(file))
    if file.startswith(b"ftyp", start + 4):
        return _end_of_boxes(file, start)
    # FFmpeg itself reads past the tags between AAC's frames, which HLS puts before each segment.
    is_aac = _AAC_FRAME.match(file, start)
    # Ogg streams that play together have their first pages side by side.
    while page := _FIRST_OGG_PAGE.match(file, start):
        sizes = file[page.end() : page.end() + ord(page[1])]
        start = page.end() + len(sizes) + sum(sizes)
    while found := _SIGNATURE.search(file, start):
        start = max(after_id3(file, found.start()), found.end())
        if _starts_a_file(file, found.start()) and not (is_aac and _AAC_FRAME.match(file, start)):
            return found.start()
    return len(file)


def _end_of_boxes(file: bytes, start: int) -> int:
    for _ in range(_MOST_BOXES):
        size = int.from_bytes(file[start : start + 4])
        size = int.from_bytes(file[start + 8 : start + 16]) if size == 1 else size
        if size < 8 or (start := start + size) >= len(file):
            break
        if _starts_a_file(file, start):
            return start
    return len(file)


def _starts_a_file(file: bytes, start: int) -> bool:
    """A frame of MP3 or AAC counts only after a tag, since any two bytes can look like one."""
    body = after_id3(file, start)
    is_tagged_mpeg = body > start and _MPEG_FRAME.match(file, body)
    return bool(
        is_tagged_mpeg or _SIGNATURE.match(file, body) or _OTHER_SIGNATURE.match(file, body)
    )
