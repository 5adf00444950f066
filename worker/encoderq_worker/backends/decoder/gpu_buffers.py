"""What both passes need on the GPU: weights, runtime buffers and CUDA graphs."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from encoderq_worker.backends.gpu import pinned


class Graphs:
    """A pass, recorded for each of `sizes`. A batch is padded to the next of them."""

    def __init__(self, stream: Any, sizes: list[int], enqueue: Callable[[int], None]) -> None:
        self._stream, self._sizes, self._graphs = stream, sizes, []
        for size in sizes:
            # Run once first: loading a kernel is not allowed during a capture.
            enqueue(size)
            stream.synchronize()
            stream.begin_capture()
            enqueue(size)
            self._graphs.append(stream.end_capture())
            self._graphs[-1].upload(stream)

    def padded(self, count: int) -> int:
        return self._sizes[bisect_left(self._sizes, count)]

    def launch(self, count: int) -> None:
        self._graphs[bisect_left(self._sizes, count)].launch(self._stream)


class Staged:
    """A runtime buffer: pinned memory that the host fills, and its copy on the device."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.host = pinned.empty(shape, dtype)
        self.host[:] = 0
        self.device = allocate(shape, dtype)

    def send(self, count: int | None = None) -> cupy.ndarray:
        stream = cupy.cuda.get_current_stream()
        pinned.copy(self.device.data.ptr, self.host[:count], stream, up=True)
        return self.device[:count]


def allocate(shape: tuple[int, ...], dtype: Any) -> cupy.ndarray:
    """Records become rows of int32."""
    if (kind := np.dtype(dtype)).names:
        return cupy.zeros((*shape, kind.itemsize // 4), np.int32)
    return cupy.zeros(shape, kind)


def upload(part: Any) -> Any:
    """The same tuples, with each array on the device in FP16."""
    if isinstance(part, np.ndarray):
        return cupy.asarray(np.ascontiguousarray(part, np.float16))
    if isinstance(part, tuple):
        return getattr(part, "_make", tuple)(map(upload, part))
    return part
