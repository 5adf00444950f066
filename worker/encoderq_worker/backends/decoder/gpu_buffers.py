"""What both passes need on the GPU: weights and runtime buffers."""

from typing import Any

import cupy
import numpy as np

from encoderq_worker.backends.gpu import pinned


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
