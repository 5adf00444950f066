"""Results that are slow to compute, kept in the engine cache from one start to the next."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgpack

_CHECKSUM_BYTES = 32


class Memo:
    """One file: a SHA-256, then msgpack. With no folder, or none that can be used, it is empty."""

    def __init__(self, folder: Path | None, kind: str, *key: object) -> None:
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        self._path = folder and folder / f"{name}.{kind}"

    def read(self) -> Any:
        """None if there is nothing, or if it is damaged."""
        with suppress(OSError):
            content = self._path.read_bytes() if self._path else b""
            checksum, body = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == hashlib.sha256(body).digest():
                return msgpack.unpackb(body)
        return None

    def write(self, value: Any) -> bool:
        """Whether it could be kept."""
        if not self._path:
            return False
        body = msgpack.packb(value)
        # Several workers may write at once, and none must see another's half-written file.
        partial = self._path.with_suffix(f".{os.urandom(4).hex()}.partial")
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(hashlib.sha256(body).digest() + body)
            partial.replace(self._path)
        except OSError:
            return False
        return True
