"""Launches the kernels on CuPy's current stream.

Activations and weights are C-ordered FP16. No launch allocates or reads a result on the host, and
grids depend on the arrays' shapes alone, so one captured CUDA graph serves any batch that fits.
"""

import math
from dataclasses import dataclass
from functools import cache

import cupy
import numpy as np

from encoderq_kernels import sources
from encoderq_kernels.twins import PoolingMode

_WARP = 32
_THREADS = 256


@dataclass(frozen=True)
class Texts:
    """Where the texts lie, in int32 device memory: `count[0]` texts, and one more offset."""

    count: cupy.ndarray
    offsets: cupy.ndarray


@cache
def _kernel(source: sources.Source) -> cupy.RawKernel:
    return cupy.RawKernel(source.code, source.name, options=("--std=c++17",))


def embed(
    texts: Texts,
    ids: cupy.ndarray,
    out: cupy.ndarray,
    *,
    words: cupy.ndarray,
    positions: cupy.ndarray,
    gain: cupy.ndarray,
    bias: cupy.ndarray,
    eps: float,
) -> None:
    """The caller must keep ids within `words`, and lengths within `positions`."""
    rows, width = out.shape
    tables = (words, positions, gain, bias, np.float32(eps))
    _kernel(sources.embed(width))(
        (math.ceil(rows * _WARP / _THREADS),),
        (_THREADS,),
        (texts.count, texts.offsets, ids, *tables, np.int32(rows), out),
    )


def gelu(values: cupy.ndarray) -> None:
    vectors = values.size // sources.WIDTH_MULTIPLE
    blocks = math.ceil(vectors / (_THREADS * sources.GELU_UNROLL))
    _kernel(sources.gelu())((blocks,), (_THREADS,), (values, np.int32(vectors)))


def allocate_tiles(max_tokens: int, max_texts: int) -> cupy.ndarray:
    return cupy.zeros((1 + max_tokens // sources.TILE_ROWS + max_texts, 4), np.int32)


def plan_tiles(texts: Texts, tiles: cupy.ndarray) -> None:
    _kernel(sources.plan_tiles())((1,), (_THREADS,), (texts.count, texts.offsets, tiles))


def attention(tiles: cupy.ndarray, qkv: cupy.ndarray, out: cupy.ndarray, heads: int) -> None:
    """Rows of `out` past the last text are left as they are."""
    rows, width = out.shape
    head_size = width // heads
    # Enough that a batch of long texts has a block for each tile. With short ones, blocks loop.
    blocks = math.ceil(1.5 * rows / sources.TILE_ROWS)
    scale = np.float32(math.log2(math.e) / math.sqrt(head_size))
    _kernel(sources.attention(head_size))(
        (heads, blocks), (sources.ATTENTION_WARPS * _WARP,), (tiles, qkv, scale, out)
    )


def pool(
    texts: Texts,
    normalize: cupy.ndarray,
    hidden: cupy.ndarray,
    out: cupy.ndarray,
    mode: PoolingMode,
) -> None:
    """`out` is FP32, with a row for as many texts as there can be."""
    _kernel(sources.pool(hidden.shape[1], mode))(
        (len(out),), (sources.POOL_THREADS,), (texts.count, texts.offsets, normalize, hidden, out)
    )
