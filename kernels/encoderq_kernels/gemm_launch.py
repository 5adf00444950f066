"""Launches Hopper's GEMM kernel, by the conventions of `launch`."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from encoderq_kernels import gemm_sources
from encoderq_kernels.gemm_sources import ROW_BYTES, SPAN, THREADS, Tile
from encoderq_kernels.launch import ELEMENTS, capability, kernel
from encoderq_kernels.reference import Activation
from encoderq_kernels.sources import HOPPER

_TENSOR_MAP = np.dtype([("opaque", np.uint8, 128)])


def can_write(out: cupy.ndarray) -> bool:
    """Whether this GPU has the kernel, and the kernel can write such a result."""
    return capability() == HOPPER and out.dtype != np.float32 and out.shape[1] % SPAN == 0


def gemm(
    tile: Tile,
    x: cupy.ndarray,
    out: cupy.ndarray,
    weight: cupy.ndarray,
    bias: cupy.ndarray | None = None,
    activation: Activation = "identity",
    factor: float = 1.0,
    *,
    residual: cupy.ndarray | None = None,
    fp8_scale: cupy.ndarray | None = None,
) -> None:
    """`activation(factor * x @ weight.T + bias) + residual`, from and into 16 bits or FP8.

    Rows of `x` are a multiple of 16 bytes, and rows of `out` a multiple of `SPAN` values. `out` may
    be the residual. An FP8 result has no residual, and its `fp8_scale` is one FP32 value.
    """
    (rows, columns), pitch = out.shape, x.shape[1] * x.itemsize
    source = gemm_sources.gemm(
        tile,
        (ELEMENTS[x.dtype.name], ELEMENTS[out.dtype.name]),
        activation,
        bias=None if bias is None else ELEMENTS[bias.dtype.name],
        has_residual=residual is not None,
    )
    x_map = _tensor_map(x, [(rows, 1)], tile.rows)
    # Of each span, row 8a + 2b + c arrives as row 8b + 2a + c.
    reordered = [(2, 1), (4, 8), (4, 2), (columns // SPAN, SPAN)]
    weight_map = _tensor_map(weight, reordered, tile.columns // tile.cluster // SPAN)
    tiles = math.ceil(rows / (tile.rows * tile.cluster)) * math.ceil(columns / tile.columns)
    clusters = cupy.cuda.Device().attributes["MultiProcessorCount"] // tile.cluster
    steps, sizes = np.int32(math.ceil(pitch / ROW_BYTES)), (np.int32(rows), np.int32(columns))
    arrays = (bias, residual, fp8_scale, out)
    kernel(source)(
        (min(tiles, clusters) * tile.cluster,),
        (THREADS,),
        (x_map, weight_map, steps, *arrays, np.float32(factor), *sizes),
        shared_mem=source.shared_bytes,
    )


def _tensor_map(
    matrix: cupy.ndarray, axes: Sequence[tuple[int, int]], taken: int
) -> np.ndarray[Any, Any]:
    """Tell the copy engine how to read a matrix of any type, as bytes.

    Args:
        matrix: What it reads.
        axes: The size, and the stride in rows, of each axis over the rows; the innermost first.
        taken: How much of the last axis one copy takes. It takes all of the others.
    """
    pitch, sizes = matrix.shape[1] * matrix.itemsize, [size for size, _ in axes]
    status, tensor_map = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        1 + len(axes),
        matrix.data.ptr,
        [driver.cuuint64_t(size) for size in (pitch, *sizes)],
        [driver.cuuint64_t(stride * pitch) for _, stride in axes],
        [driver.cuuint32_t(size) for size in (ROW_BYTES, *sizes[:-1], taken)],
        [driver.cuuint32_t(1)] * (1 + len(axes)),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise cupy.cuda.driver.CUDADriverError(status)
    return np.frombuffer(
        ctypes.string_at(tensor_map.getPtr(), _TENSOR_MAP.itemsize), _TENSOR_MAP
    ).copy()
