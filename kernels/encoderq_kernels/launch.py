"""Launches the kernels on CuPy's current stream.

Activations and weights are C-ordered FP16. An array of bytes is FP8, and holds its values times
`fp8_scale`. No launch allocates or reads a result on the host, and grids depend on the arrays'
shapes alone, so one captured CUDA graph serves any batch that fits.
"""

import math
from dataclasses import dataclass
from functools import cache

import cupy
import numpy as np
from cupy.cuda import nvrtc

from encoderq_kernels import sources
from encoderq_kernels.twins import PoolingMode

_WARP = 32
_THREADS = 256


@dataclass(frozen=True)
class Texts:
    """Where the texts lie, in int32 device memory: `count[0]` texts, and one more offset."""

    count: cupy.ndarray
    offsets: cupy.ndarray


def compile_for(source: sources.Source, capability: int) -> tuple[bytes, str]:
    """The machine code and the compiler's warnings. It needs no GPU.

    `cupy.RawKernel` would do, but cannot name Hopper's own target, which attention needs.
    """
    target = "sm_90a" if capability == 90 else f"sm_{capability}"
    program = nvrtc.createProgram(source.code, source.name, [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={target}", "--std=c++17", "--ftz=true"])
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program).strip("\0")
    except nvrtc.NVRTCError as error:
        error.add_note(nvrtc.getProgramLog(program))
        raise
    finally:
        nvrtc.destroyProgram(program)


@cache
def _kernel(source: sources.Source) -> cupy.cuda.Function:
    module = cupy.cuda.Module()
    module.load(compile_for(source, int(cupy.cuda.Device().compute_capability))[0])
    return module.get_function(source.name)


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


def norm(
    x: cupy.ndarray,
    out: cupy.ndarray,
    gain: cupy.ndarray,
    bias: cupy.ndarray,
    eps: float,
    *,
    residual: cupy.ndarray | None = None,
    fp8_out: cupy.ndarray | None = None,
    fp8_scale: float = 1.0,
) -> None:
    """The layer norm of `x`, or of `x + residual`. `out` may be either of them."""
    rows, width = out.shape
    affine = (gain, bias, np.float32(eps))
    _kernel(sources.norm(width, residual is not None, fp8_out is not None))(
        (math.ceil(rows * _WARP / _THREADS),),
        (_THREADS,),
        (x, residual, *affine, np.int32(rows), out, fp8_out, np.float32(fp8_scale)),
    )


def quantise(values: cupy.ndarray, out: cupy.ndarray, fp8_scale: float) -> None:
    vectors = values.size // sources.WIDTH_MULTIPLE
    _kernel(sources.quantise())(
        (math.ceil(vectors / _THREADS),),
        (_THREADS,),
        (values, np.int32(vectors), out, np.float32(fp8_scale)),
    )


def allocate_tiles(max_tokens: int, max_texts: int) -> cupy.ndarray:
    return cupy.zeros((1 + max_tokens // sources.TILE_ROWS + max_texts, 4), np.int32)


def plan_tiles(texts: Texts, tiles: cupy.ndarray) -> None:
    _kernel(sources.plan_tiles())((1,), (_THREADS,), (texts.count, texts.offsets, tiles))


def attention(
    tiles: cupy.ndarray, qkv: cupy.ndarray, out: cupy.ndarray, heads: int, fp8_scale: float = 1.0
) -> None:
    """`out` is FP16 or FP8. Its rows past the last text are left as they are."""
    rows, width = out.shape
    head_size = width // heads
    # Enough that a batch of long texts has a block for each tile. With short ones, blocks loop.
    blocks = math.ceil(1.5 * rows / sources.TILE_ROWS)
    scale = np.float32(math.log2(math.e) / math.sqrt(head_size))
    _kernel(sources.attention(head_size, fp8=out.dtype == np.uint8))(
        (heads, blocks),
        (sources.TILE_ROWS // 16 * _WARP,),
        (tiles, qkv, scale, out, np.float32(fp8_scale)),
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
