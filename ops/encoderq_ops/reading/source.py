"""A file or standard input as bytes, gzipped or not."""

import gzip
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, cast

from encoderq.file_slice import FileSlice
from encoderq_ops.reading.rows import UnreadableFile

STANDARD_INPUT = Path("-")
CHUNK_BYTES = 1 << 18
_OTHER_KINDS = {
    rb"PK\x03\x04": "a spreadsheet, document or zip archive; save it as CSV, or unpack it",
    rb"\xd0\xcf\x11\xe0": "an Office file; save it as CSV or text",
    rb"%PDF-|\{\\rtf": "a document; save its text as a text file",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "not packed with gzip; unpack it into standard input",
    rb".{257}ustar[\0 ]": "a tar archive; unpack it",
}


class InputFile(ExitStack):
    """An open input. `head` is its first chunk, unpacked, and `size` a regular file's on disk."""

    def __init__(self, path: Path, file: BinaryIO | None = None) -> None:
        """Open `path`, unless it is given as `file`, which must then be seekable."""
        super().__init__()
        with ExitStack() as opened:
            given = file or (sys.stdin.buffer if path == STANDARD_INPUT else None)
            self.file = given or opened.enter_context(path.open("rb"))
            self._version = self._look()
            self.size = self._version and self._version[0]
            self.head = self.file.read(CHUNK_BYTES)
            self.is_packed = self.head.startswith(b"\x1f\x8b")
            self._unpacked = self._stored = self.file
            if self.is_packed:
                self._stored = cast("BinaryIO", _Rewound(self.head, self.file))
                self._unpacked = cast("BinaryIO", gzip.GzipFile(fileobj=self._stored, mode="rb"))
                self.head = self._unpacked.read(CHUNK_BYTES)
            for start, kind in _OTHER_KINDS.items():
                if re.match(start, self.head, re.DOTALL):
                    raise UnreadableFile(f"it is {kind}")
            self.push(opened.pop_all())
        #: How much has been read, from 0 to 1, if that can be known.
        self.fraction: float | None = None
        #: How many lines that much holds. What cuts it into lines says so, by `count_lines`.
        self.lines = 0

    def count_lines(self, more: int) -> None:
        self.lines += more

    def check_unchanged(self) -> None:
        """What was read from a file that is being written may be cut short, or of two versions."""
        if self._look() != self._version:
            raise UnreadableFile("it was changed during the run; run the command again")

    def chunks(self) -> Iterator[bytes]:
        chunk = self.head
        while chunk:
            self.check_unchanged()
            self.fraction = self._stored.tell() / self.size if self.size else None
            yield chunk
            chunk = self._unpacked.read(CHUNK_BYTES)
        self.check_unchanged()

    def _look(self) -> tuple[int, int] | None:
        """The size and the time of change, unless it is a pipe."""
        if isinstance(raw := getattr(self.file, "raw", None), FileSlice):  # of an object store
            return raw.size, 0
        status = os.fstat(self.file.fileno())
        return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


class _Rewound:
    """Gives again what was read from a pipe, which cannot seek back."""

    def __init__(self, taken: bytes, rest: BinaryIO) -> None:
        self._taken = taken
        self._rest = rest

    def read(self, size: int) -> bytes:
        part, self._taken = self._taken[:size], self._taken[size:]
        return part or self._rest.read(size)

    def tell(self) -> int:
        return self._rest.tell() - len(self._taken)
