"""Launches Hopper's GEMM kernel, by the conventions of `launch`."""

import ctypes
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from encoderq_kernels import gemm_sources
from encoderq_kernels.gemm_sources import ROW_BYTES, SPAN, THREADS, LayerNorm, Tile
from encoderq_kernels.launch import ELEMENTS, capability, kernel
from encoderq_kernels.reference import Activation
from encoderq_kernels.sources import HOPPER, Element, KernelSource

_TENSOR_MAP = np.dtype([("opaque", np.uint8, 128)])
_NO_MAP = np.zeros(1, _TENSOR_MAP)
_NO_NORM = LayerNorm(None, None, 0)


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
    norm: LayerNorm | None = None,
) -> None:
    """`activation(factor * x @ weight.T + bias + residual)`, from and into 16 bits or FP8.

    Rows of `x` are a multiple of 16 bytes, and rows of `out` a multiple of `SPAN` values. `out` may
    be the residual. The `fp8_scale` of an FP8 result is one FP32 value. A `norm` takes the
    activation's place, and needs a residual and a tile from `gemm_sources.norm_tile`.
    """
    (rows, columns), pitch = out.shape, x.shape[1] * x.itemsize
    gain, norm_bias, eps, copy, copy_scale = norm or _NO_NORM
    source = gemm_sources.gemm(
        tile,
        (ELEMENTS[x.dtype.name], ELEMENTS[out.dtype.name]),
        activation,
        bias=_element(bias),
        residual=_element(residual),
        has_norm=norm is not None,
        has_fp8_copy=copy is not None,
    )
    down, across = (1, tile.cluster) if norm else (tile.cluster, 1)
    # Of each span, row 8a + 2b + c arrives as row 8b + 2a + c.
    reordered = [(2, 1), (4, 8), (4, 2), (columns // SPAN, SPAN)]
    maps = (
        _tensor_map(x, [(rows, 1)], tile.rows // across),
        _tensor_map(weight, reordered, tile.columns // down // SPAN),
        _NO_MAP if residual is None else _tensor_map(residual, [(rows, 1)], tile.rows, 2 * SPAN),
    )
    tiles = math.ceil(rows / (tile.rows * down)) * math.ceil(columns / (tile.columns * across))
    sizes = map(np.int32, (math.ceil(pitch / ROW_BYTES), rows, columns))
    for_norm = (gain, norm_bias, np.float32(eps), copy, np.float32(copy_scale))
    kernel(source)(
        (min(tiles, _resident_clusters(source, tile.cluster)) * tile.cluster,),
        (THREADS,),
        (*maps, *sizes, np.float32(factor), bias, fp8_scale, out, *for_norm),
        shared_mem=source.shared_bytes,
    )


def usable_share(tile: Tile) -> float:
    """The share of the GPU's multiprocessors that this tile's clusters can occupy."""
    # Every variant fills a multiprocessor with one block, so one that compiles quickly will do.
    source = gemm_sources.gemm(Tile(64, 128, tile.cluster), ("fp16_t", "fp16_t"))
    blocks = _resident_clusters(source, tile.cluster) * tile.cluster
    return float(blocks / cupy.cuda.Device().attributes["MultiProcessorCount"])


def _element(array: cupy.ndarray | None) -> Element | None:
    return None if array is None else ELEMENTS[array.dtype.name]


@cache
def _resident_clusters(source: KernelSource, cluster: int) -> int:
    """How many run at once. A cluster cannot span two of the GPU's groups of multiprocessors."""
    shape = driver.CUlaunchAttribute()
    shape.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape.value.clusterDim.x, shape.value.clusterDim.y, shape.value.clusterDim.z = cluster, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = cluster, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = THREADS, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = source.shared_bytes, [shape], 1
    function = driver.CUfunction(kernel(source).ptr)
    return int(_checked(*driver.cuOccupancyMaxActiveClusters(function, config)))


def _checked(status: int, result: Any) -> Any:
    if status:
        raise cupy.cuda.driver.CUDADriverError(status)
    return result


def _tensor_map(
    matrix: cupy.ndarray, axes: Sequence[tuple[int, int]], taken: int, row_bytes: int = ROW_BYTES
) -> np.ndarray[Any, Any]:
    """Tell the copy engine how to read a matrix of any type, as bytes.

    Args:
        matrix: What it reads.
        axes: The size, and the stride in rows, of each axis over the rows; the innermost first.
        taken: How much of the last axis one copy takes. It takes all of the others.
        row_bytes: How much of a row one copy takes. `ROW_BYTES` arrive swizzled, for wgmma.
    """
    pitch, sizes = matrix.shape[1] * matrix.itemsize, [size for size, _ in axes]
    swizzles, is_swizzled = driver.CUtensorMapSwizzle, row_bytes == ROW_BYTES
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        1 + len(axes),
        matrix.data.ptr,
        [driver.cuuint64_t(size) for size in (pitch, *sizes)],
        [driver.cuuint64_t(stride * pitch) for _, stride in axes],
        [driver.cuuint32_t(size) for size in (row_bytes, *sizes[:-1], taken)],
        [driver.cuuint32_t(1)] * (1 + len(axes)),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzles.CU_TENSOR_MAP_SWIZZLE_128B if is_swizzled else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    tensor_map = _checked(*encoded)
    return np.frombuffer(
        ctypes.string_at(tensor_map.getPtr(), _TENSOR_MAP.itemsize), _TENSOR_MAP
    ).copy()
