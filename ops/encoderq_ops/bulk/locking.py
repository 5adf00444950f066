"""Keeps a second run from writing where one already does."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from encoderq import EncoderqError


@contextmanager
def locked(path: Path, folder: Path) -> Iterator[None]:
    """Hold a lock on `path`, which stands for `folder`. Windows has no such locks."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EncoderqError(f"another run is writing to {folder}") from None
        yield
    finally:
        os.close(descriptor)
