"""A part of a file, as a file of its own."""

import io
from typing import Any, BinaryIO


class FileSlice(io.RawIOBase):
    """Reads a seekable file from `start` to `end`, by default its own. Slices may share a file."""

    def __init__(self, file: BinaryIO, start: int = 0, end: int | None = None) -> None:
        super().__init__()
        if end is None:
            file.seek(0, io.SEEK_END)
            end = file.tell()
        self._file, self._start, self._place = file, start, 0
        self.size = end - start

    def part(self, start: int, end: int) -> "FileSlice":
        return FileSlice(self._file, self._start + start, self._start + end)

    def at(self, place: int, count: int) -> bytes:
        """Up to `count` bytes from `place` on. It does not move the place of the next `read`."""
        if place >= self.size:
            return b""
        self._file.seek(self._start + place)
        return self._file.read(min(count, self.size - place))

    def readinto(self, buffer: Any) -> int:
        found = self.at(self._place, len(buffer))
        buffer[: len(found)] = found
        self._place += len(found)
        return len(found)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = max((0, self._place, self.size)[whence] + offset, 0)
        return self._place

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
