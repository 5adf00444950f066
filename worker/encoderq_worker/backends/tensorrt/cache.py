"""Engines on disk. They hold no weights, so models of the same shape share them."""

import hashlib
import os
from pathlib import Path

import msgpack

_CHECKSUM_BYTES = 32


class EngineCache:
    """A file is a SHA-256 of the rest, then msgpack `[environment, plan, compiled kernels]`."""

    def __init__(self, folder: Path, device: str, environment: str) -> None:
        """Files are named for `device`. Those of another `environment` are refused."""
        self.folder = folder
        self._device = device
        self._environment = environment

    def read(self, key: object) -> tuple[bytes, bytes]:
        """Raises `FileNotFoundError`, or `ValueError` with the reason why the file is of no use."""
        try:
            content = self._path(key).read_bytes()
        except (PermissionError, NotADirectoryError) as error:
            raise ValueError("the cache cannot be read") from error
        checksum, body = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != hashlib.sha256(body).digest():
            raise ValueError("a cached engine is damaged")
        environment, plan, compiled = msgpack.unpackb(body)
        if environment != self._environment:
            raise ValueError(f"a cached engine was built for {environment}")
        return plan, compiled

    def write(self, key: object, plan: bytes, compiled: bytes) -> None:
        body = msgpack.packb([self._environment, plan, compiled])
        path = self._path(key)
        # Several workers may build at once, and none must see another's half-written file.
        partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
        self.folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(body).digest() + body)
        partial.replace(path)

    def _path(self, key: object) -> Path:
        name = hashlib.sha256(repr((self._device, key)).encode()).hexdigest()[:32]
        return self.folder / f"{name}.engine"
