"""Reads weights from their files into the GPU's memory."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, cycle
from typing import Any, Self

import cupy
import numpy as np
import structlog

from encoderq_worker.backends.cuda import direct_storage, pinned
from encoderq_worker.backends.cuda.calls import finish_uploads
from encoderq_worker.backends.cuda.steps import HALF_TYPES
from encoderq_worker.core.process import USABLE_CORES
from encoderq_worker.models.weights import Matrix, TensorRef

log = structlog.get_logger()

_ALIGNMENT = 256
_MOST_THREADS = 16
_PIECE_BYTES, _DIRECT_PIECE_BYTES = 1 << 22, 1 << 26
_THROUGH_HOST = "pinned buffers"


def on_device(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type of a CuPy array that holds such values. The kernels take uint16 for BF16."""
    return np.dtype(np.uint16) if dtype == HALF_TYPES["bf16"] else dtype


def starts(weights: Sequence[Matrix]) -> list[int]:
    """Where each weight starts in the one block that holds them all, and where the block ends."""
    return [0, *accumulate(-(-w.nbytes // _ALIGNMENT) * _ALIGNMENT for w in weights)]


def unpack(weights: Sequence[Matrix], block: cupy.ndarray) -> list[cupy.ndarray]:
    return [
        cupy.ndarray(weight.shape, on_device(weight.dtype), block.data + start)
        for weight, start in zip(weights, starts(weights), strict=False)
    ]


class _Staging:
    """One thread's two pinned buffers. It reads into one while the other is copied."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        buffers = pinned.empty((2, _PIECE_BYTES), np.uint8)
        self._turns = cycle([(each, cupy.cuda.Event(disable_timing=True)) for each in buffers])

    def send(self, piece: TensorRef, place: int) -> None:
        buffer, copied = next(self._turns)
        copied.synchronize()
        piece.read_into(buffer[: piece.nbytes].view(piece.dtype))
        pinned.copy(place, buffer[: piece.nbytes], self.stream, up=True)
        copied.record(self.stream)


class Loader:
    """Its arrays are filled in the background, by many threads, until its `with` block ends."""

    def __init__(self, direct: bool = False, model: str | None = None) -> None:
        """Set it up. With `model`, the log tells how its weights were read, and how fast."""
        self._direct = direct_storage.Reader() if direct else None
        self._model = model
        self._threads = ThreadPoolExecutor(min(USABLE_CORES, _MOST_THREADS), "load")
        self._stagings: dict[int, _Staging] = {}
        self._jobs: list[Future[None]] = []
        # They must outlast the copies into them.
        self._blocks: list[cupy.ndarray] = []
        self._began = time.monotonic()
        #: By the way that they took.
        self.bytes: Counter[str] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_error: object) -> None:
        self._threads.shutdown(cancel_futures=kind is not None)
        for staging in self._stagings.values():
            staging.stream.synchronize()
        self._stagings.clear()
        if kind is None:
            for job in self._jobs:
                job.result()
            finish_uploads()
            if self._model:
                rate = round(self.bytes.total() / 1e9 / (time.monotonic() - self._began), 2)
                log.info("loaded weights", model=self._model, bytes=dict(self.bytes), gb_per_s=rate)

    def upload(self, weights: Sequence[Matrix]) -> list[cupy.ndarray]:
        if not weights:
            return []
        self._blocks.append(block := cupy.empty(starts(weights)[-1], np.uint8))
        arrays = unpack(weights, block)
        for weight, array in zip(weights, arrays, strict=True):
            if isinstance(weight, TensorRef):
                self._read(weight, array)
            else:
                array.set(np.ascontiguousarray(weight).view(array.dtype))
        return arrays

    def _read(self, weight: TensorRef, array: cupy.ndarray) -> None:
        direct = self._direct
        if direct and not direct.can_read(weight):
            direct = None
        self.bytes[direct.way if direct else _THROUGH_HOST] += weight.nbytes
        first = 0
        for piece in weight.pieces(_DIRECT_PIECE_BYTES if direct else _PIECE_BYTES):
            rows, first = array[first : first + len(piece)], first + len(piece)
            self._jobs.append(
                self._threads.submit(direct.read if direct else self._send, piece, rows)
            )

    def _send(self, piece: TensorRef, rows: cupy.ndarray) -> None:
        if (thread := threading.get_ident()) not in self._stagings:
            self._stagings[thread] = _Staging()
        self._stagings[thread].send(piece, rows.data.ptr)


def upload(weights: Sequence[Matrix]) -> list[cupy.ndarray]:
    """For a few weights, which are there when it returns."""
    with Loader() as loader:
        return loader.upload(weights)
