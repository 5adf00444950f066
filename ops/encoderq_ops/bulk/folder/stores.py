"""Files on this machine and in object stores, behind fsspec's one interface."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

from encoderq import EncoderqError
from encoderq.file_slice import FileSlice
from encoderq_ops.bulk.locking import locked
from encoderq_ops.reading.parquet import arrow

# pyarrow reaches these by itself. An object appears in them whole, or not at all.
_OBJECT_STORES = ("s3", "gs", "gcs", "abfs", "abfss")
_BYTES_A_FETCH = 1 << 20


@dataclass(frozen=True)
class Location:
    """A path in a file system. As a string it shows no password, nor anything else of the URL's."""

    system: Any
    path: str
    scheme: str = ""

    @classmethod
    def parse(cls, given: str) -> "Location":
        """Take a path or a URL."""
        scheme = given.partition("://")[0] if "://" in given else ""
        if scheme in ("", "file"):
            system = LocalFileSystem()
            return cls(system, system._strip_protocol(given).rstrip("/") or "/")
        try:
            if scheme not in _OBJECT_STORES:
                system, path = fsspec.core.url_to_fs(given)
                return cls(system, path.rstrip("/"), scheme)
            url = urlsplit(given, allow_fragments=False)
            # The path stays apart, since a key or a pattern is not escaped as a URL is.
            system, root = arrow().fs.FileSystem.from_uri(url._replace(path="").geturl())
        except (ValueError, ImportError, OSError) as error:
            cause = str(error).replace(given.partition("://")[2].partition("/")[0], "...")
            raise EncoderqError(f"cannot open the {scheme}:// URL: {cause}") from None
        return cls(ArrowFSWrapper(system), (root + url.path).rstrip("/"), scheme)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else self.path

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=f"{self.path.rstrip('/')}/{name}")

    @property
    def real(self) -> str:
        """As `str`, but the same whichever links or dots lead to it."""
        return str(self) if self.scheme else os.path.realpath(self.path)

    def info(self) -> dict[str, Any]:
        """Its `type` and `size`, and more. For a link, those of what it leads to."""
        return dict(self.system.info(self.path if self.scheme else self.real))

    def children(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The name and the `info` of all that is in a folder, in order."""
        for info in sorted(self.system.ls(self.path, detail=True), key=itemgetter("name")):
            if (path := info["name"].rstrip("/")) != self.path:
                name = path.rpartition("/")[2]
                # One that leads nowhere fails when it is read.
                with suppress(FileNotFoundError):
                    info |= (self / name).info() if info.get("islink") else {}  # noqa: PLW2901
                yield name, info

    def files(self) -> set[str]:
        """The relative path of each file at any depth below it."""
        found = self.system.find(self.path) if self.exists() else []
        start = len(self.path.rstrip("/")) + 1
        return {path[start:] for path in found if path[start:]}

    def exists(self) -> bool:
        """Unlike fsspec's own, it raises if the store refuses to say."""
        with suppress(FileNotFoundError):
            return bool(self.info())
        return False

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.system.rm_file(self.path)

    @contextmanager
    def reading(self) -> Iterator[BinaryIO]:
        if not self.scheme:
            with Path(self.path).open("rb") as file:
                yield file
            return
        with self.system.open(self.path, "rb") as file:
            yield io.BufferedReader(FileSlice(file), _BYTES_A_FETCH)


class Draft:
    """A file that appears at `target` whole, or not at all.

    Args:
        drafts: A folder for such files on the same file system. A killed run leaves them in it.
    """

    def __init__(self, target: Location, drafts: Location) -> None:
        self._target, self._draft = target, drafts / os.urandom(8).hex()
        self.file: BinaryIO = (
            tempfile.TemporaryFile() if target.scheme else Path(self._draft.path).open("w+b")  # noqa: SIM115
        )

    def publish(self) -> None:
        target, system = self._target, self._target.system
        is_direct = target.scheme in _OBJECT_STORES
        with self.file:
            if target.scheme:
                self.file.seek(0)
                with system.open((target if is_direct else self._draft).path, "wb") as remote:
                    shutil.copyfileobj(self.file, remote, _BYTES_A_FETCH)
            else:
                self.file.flush()
                os.fsync(self.file.fileno())
        if not is_direct:
            system.makedirs(target.path.rpartition("/")[0], exist_ok=True)
            move = system.mv if target.scheme else os.replace
            move(self._draft.path, target.path)

    def discard(self) -> None:
        self.file.close()
        if not self._target.scheme:
            self._draft.remove()


@contextmanager
def drafts_in(folder: Location, name: str) -> Iterator[None]:
    """Make `folder`, and in it one for drafts. On this machine, it keeps other runs out."""
    drafts, system = folder / name, folder.system
    if folder.scheme in _OBJECT_STORES:
        yield
        return
    system.makedirs(drafts.path, exist_ok=True)
    with nullcontext() if folder.scheme else locked(Path(folder.path), Path(folder.path)):
        try:
            yield
        finally:
            with suppress(OSError):
                system.rm(drafts.path, recursive=True)
