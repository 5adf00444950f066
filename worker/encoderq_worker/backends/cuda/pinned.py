"""Host memory that the GPU can reach by itself."""

import math
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import DTypeLike, NDArray


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate pinned memory outside CuPy's pool, which rounds sizes up to a power of two."""
    size = math.prod(shape)
    memory = cupy.cuda.PinnedMemory(size * np.dtype(dtype).itemsize)
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), dtype, size).reshape(shape)


def seen_from_device(pinned: NDArray[Any]) -> cupy.ndarray:
    memory = cupy.cuda.UnownedMemory(pinned.ctypes.data, pinned.nbytes, pinned, device_id=0)
    return cupy.ndarray(pinned.shape, pinned.dtype, cupy.cuda.MemoryPointer(memory, 0))


def copy(device: int, pinned: NDArray[Any], stream: cupy.cuda.Stream, up: bool) -> None:
    ends = (device, pinned.ctypes.data) if up else (pinned.ctypes.data, device)
    runtime.memcpyAsync(*ends, pinned.nbytes, runtime.memcpyDefault, stream.ptr)
