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
from cupy.cuda import driver, nvrtc, runtime

from encoderq_kernels import sources
from encoderq_kernels.reference import Activation, PoolingMode, SparsePooling

_WARP = 32
_THREADS = sources.THREADS


@dataclass(frozen=True)
class Texts:
    """Where the texts lie, in int32 device memory: `count[0]` texts, and one more offset."""

    count: cupy.ndarray
    offsets: cupy.ndarray


def compile_for(source: sources.KernelSource, capability: int) -> tuple[bytes, str]:
    """The machine code and the compiler's warnings. It needs no GPU.

    `cupy.RawKernel` would do, but cannot name Hopper's own target, which some kernels need.
    """
    target = "sm_90a" if capability == sources.HOPPER else f"sm_{capability}"
    program = nvrtc.createProgram(source.code, source.name, [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={target}", "--std=c++17", "--ftz=true"])
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program).strip("\0")
    except nvrtc.NVRTCError as error:
        error.add_note(nvrtc.getProgramLog(program))
        raise
    finally:
        nvrtc.destroyProgram(program)


def capability() -> int:
    return int(cupy.cuda.Device().compute_capability)


@cache
def kernel(source: sources.KernelSource, shared_bytes: int = 0) -> cupy.cuda.Function:
    """Compile a kernel. `shared_bytes` is the shared memory that its launches will ask for."""
    module = cupy.cuda.Module()
    module.load(compile_for(source, capability())[0])
    function = module.get_function(source.name)
    if shared_bytes:
        limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(function.ptr, limit, shared_bytes)
    return function


def embed(
    texts: Texts,
    ids: cupy.ndarray,
    out: cupy.ndarray,
    *,
    token_embeddings: cupy.ndarray,
    positions: cupy.ndarray | None,
    gain: cupy.ndarray,
    bias: cupy.ndarray,
    eps: float,
    padding_id: int | None = None,
    second_segment: cupy.ndarray | None = None,
    splits: cupy.ndarray | None = None,
) -> None:
    """Embed tokens. Ids must lie within `token_embeddings`, and lengths within `positions`."""
    rows, width = out.shape
    padding = np.int32(-1 if padding_id is None else padding_id)
    segment = None if splits is None else second_segment
    tables = (token_embeddings, positions, segment, padding, gain, bias, np.float32(eps))
    kernel(sources.embed(width))(
        (math.ceil(rows * _WARP / _THREADS),),
        (_THREADS,),
        (texts.count, texts.offsets, splits, ids, *tables, np.int32(rows), out),
    )


def gelu(values: cupy.ndarray) -> None:
    vectors = values.size // sources.WIDTH_MULTIPLE
    blocks = math.ceil(vectors / (_THREADS * sources.GELU_UNROLL))
    kernel(sources.gelu())((blocks,), (_THREADS,), (values, np.int32(vectors)))


def gated_gelu(x: cupy.ndarray, out: cupy.ndarray) -> None:
    width, vectors = (size // sources.WIDTH_MULTIPLE for size in (out.shape[1], out.size))
    kernel(sources.gated_gelu())(
        (math.ceil(vectors / _THREADS),), (_THREADS,), (x, np.int32(width), np.int32(vectors), out)
    )


def rotate(texts: Texts, qkv: cupy.ndarray, cos_sin_cache: cupy.ndarray) -> None:
    """Apply RoPE in place. The caller must keep lengths within `cos_sin_cache`."""
    head_size = 2 * cos_sin_cache.shape[2]
    heads = qkv.shape[1] // 3 // head_size
    kernel(sources.rotate(head_size))(
        (math.ceil(len(qkv) * _WARP / _THREADS),),
        (_THREADS,),
        (texts.count, texts.offsets, cos_sin_cache, np.int32(heads), qkv),
    )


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
    used_width: int | None = None,
) -> None:
    """The layer norm of `x`, or of `x + residual`. `out` may be either of them.

    Columns past `used_width` do not count, and must be zero in every input.
    """
    rows, width = out.shape
    affine = (gain, bias, np.float32(eps))
    kernel(sources.norm(width, residual is not None, fp8_out is not None, used_width))(
        (math.ceil(rows * _WARP / _THREADS),),
        (_THREADS,),
        (x, residual, *affine, np.int32(rows), out, fp8_out, np.float32(fp8_scale)),
    )


def quantise(values: cupy.ndarray, out: cupy.ndarray, fp8_scale: float) -> None:
    vectors = values.size // sources.WIDTH_MULTIPLE
    kernel(sources.quantise())(
        (math.ceil(vectors / _THREADS),),
        (_THREADS,),
        (values, np.int32(vectors), out, np.float32(fp8_scale)),
    )


def allocate_tiles(max_tokens: int, max_texts: int) -> cupy.ndarray:
    return cupy.zeros((1 + max_tokens // sources.TILE_ROWS + max_texts, 4), np.int32)


def plan_tiles(texts: Texts, tiles: cupy.ndarray) -> None:
    kernel(sources.plan_tiles())((1,), (_THREADS,), (texts.count, texts.offsets, tiles))


def attention(
    tiles: cupy.ndarray,
    qkv: cupy.ndarray,
    out: cupy.ndarray,
    heads: int,
    fp8_scale: float = 1.0,
    *,
    window: int | None = None,
    bias: cupy.ndarray | None = None,
) -> None:
    """Run attention into FP16 or FP8. The rows past the last text are left as they are."""
    rows, width = out.shape
    head_size = width // heads
    # Enough that a batch of long texts has a block for each tile. With short ones, blocks loop.
    blocks = math.ceil(1.5 * rows / sources.TILE_ROWS)
    scale = np.float32(math.log2(math.e) / math.sqrt(head_size))
    reach = 0 if bias is None else bias.shape[1] // 2
    kernel(sources.attention(head_size, out.dtype == np.uint8, window, reach))(
        (heads, blocks),
        (sources.TILE_ROWS // 16 * _WARP,),
        (tiles, qkv, scale, out, np.float32(fp8_scale), bias),
    )


def pool(
    texts: Texts,
    normalize: cupy.ndarray | None,
    hidden: cupy.ndarray,
    out: cupy.ndarray,
    mode: PoolingMode,
    skips: cupy.ndarray | None = None,
) -> None:
    """Pool into FP32 or FP16. `out` has a row for as many texts as can be, which may lie apart."""
    stride = np.int32(out.strides[0] // out.dtype.itemsize)
    kernel(sources.pool(hidden.shape[1], mode, out.dtype == np.float32))(
        (len(out),),
        (sources.POOL_THREADS,),
        (texts.count, texts.offsets, skips, normalize, hidden, out, stride),
    )


def dense(
    x: cupy.ndarray,
    out: cupy.ndarray,
    weight: cupy.ndarray,
    bias: cupy.ndarray,
    activation: Activation = "identity",
    added: cupy.ndarray | None = None,
) -> None:
    """Run a dense layer into FP32 or FP16. Columns of `out` beyond `weight`'s rows become zero."""
    rows, stride = out.shape
    kernel(sources.dense(activation, out.dtype == np.float32))(
        _tiles(rows, stride),
        (_THREADS,),
        (
            x,
            np.int32(rows),
            weight,
            bias,
            *map(np.int32, weight.shape),
            added,
            out,
            np.int32(stride),
        ),
    )


def normalize_rows(
    texts: Texts | None, normalize: cupy.ndarray | None, x: cupy.ndarray, out: cupy.ndarray
) -> None:
    """Scale rows of FP32 or FP16 to unit length; with None, all. `x` may have spare columns."""
    rows, width = out.shape
    count = None if texts is None else texts.count
    kernel(sources.normalize_rows(x.dtype == np.float32, out.dtype == np.float32))(
        (math.ceil(rows * _WARP / _THREADS),),
        (_THREADS,),
        (count, normalize, x, np.int32(x.shape[1]), out, np.int32(rows), np.int32(width)),
    )


def pool_sparse(
    texts: Texts,
    x: cupy.ndarray,
    out: cupy.ndarray,
    weight: cupy.ndarray,
    bias: cupy.ndarray,
    pooling: SparsePooling,
) -> None:
    """Pools the logits `x @ weight.T + bias`. `out` is FP32, `[texts, words]`."""
    _zero(out)
    kernel(sources.pool_sparse(pooling))(
        _tiles(len(x), len(weight)),
        (_THREADS,),
        (texts.count, texts.offsets, x, weight, bias, *map(np.int32, weight.shape), out),
    )


def list_terms(weights: cupy.ndarray, spans: cupy.ndarray, terms: cupy.ndarray) -> None:
    """List the weights that are not zero, as `reference.TERM`s. `spans` is int64, `[1 + rows, 2]`.

    It gets the start and end within `terms` of all the lists together, and then of each row's.
    """
    _zero(spans)
    kernel(sources.list_terms())(
        (len(weights),), (_THREADS,), (weights, np.int32(weights.shape[1]), spans, terms)
    )


def _tiles(*sizes: int) -> tuple[int, ...]:
    return tuple(math.ceil(size / sources.PRODUCT_TILE) for size in sizes)


def _zero(array: cupy.ndarray) -> None:
    runtime.memsetAsync(array.data.ptr, 0, array.nbytes, cupy.cuda.get_current_stream().ptr)
