"""Launches the kernels on CuPy's current stream.

Arrays are C-ordered, and FP16 unless a launcher says otherwise. An array of uint16 is BF16. One of
bytes is FP8, and holds its values times `fp8_scale`. Norms' weights are always FP16.

No launch allocates or reads a result on the host, and grids depend on the arrays' shapes alone, so
one captured CUDA graph serves any batch that fits.
"""

import math
from dataclasses import dataclass
from functools import cache

import cupy
import numpy as np
from cupy.cuda import driver, nvrtc, runtime

from encoderq_kernels import sources
from encoderq_kernels.reference import Activation, Heads, PoolingMode, SparsePooling
from encoderq_kernels.sources import HOPPER, Element, Tile

_WARP = 32
_THREADS = sources.THREADS
ELEMENTS: dict[str, Element] = {
    "float16": "fp16_t",
    "uint16": "bf16_t",
    "float32": "float",
    "uint8": "fp8_t",
}
# A linear layer with this many columns fills the GPU with large tiles, however few its rows.
_MANY_COLUMNS = 16_384
_SMALL_TILE_UP_TO_ROWS = 64
# On Hopper, the first of these that gives most multiprocessors a block is the fastest.
_TILES = [Tile(128, 128, 256, stages=3), Tile(64, 64, 128, stages=4), Tile(64, 32, 128, stages=8)]
_ENOUGH_BLOCKS = 90
# The size of tiles.cuh's structure.
_TILE_WORDS = 8


@dataclass(frozen=True)
class Texts:
    """Where the texts lie, in int32 device memory: `count[0]` texts, and one more offset."""

    count: cupy.ndarray
    offsets: cupy.ndarray
    #: For each text, the first row and the length of a prefix that it takes from an earlier text.
    #: Only RoPE and causal attention heed it.
    prefixes: cupy.ndarray | None = None


def compile_for(source: sources.KernelSource, capability: int) -> tuple[bytes, str]:
    """The machine code and the compiler's warnings. It needs no GPU.

    `cupy.RawKernel` would do, but cannot name Hopper's own target, which some kernels need.
    """
    target = "sm_90a" if capability == HOPPER else f"sm_{capability}"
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
def kernel(source: sources.KernelSource) -> cupy.cuda.Function:
    module = cupy.cuda.Module()
    module.load(compile_for(source, capability())[0])
    function = module.get_function(source.name)
    if source.shared_bytes:
        limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(function.ptr, limit, source.shared_bytes)
    return function


def embed(
    texts: Texts,
    ids: cupy.ndarray,
    out: cupy.ndarray,
    *,
    token_embeddings: cupy.ndarray,
    positions: cupy.ndarray | None = None,
    gain: cupy.ndarray | None = None,
    bias: cupy.ndarray | None = None,
    eps: float = 0.0,
    scale: float = 1.0,
    padding_id: int | None = None,
    second_segment: cupy.ndarray | None = None,
    splits: cupy.ndarray | None = None,
) -> None:
    """Embed tokens, into any type. Ids and lengths must lie within the tables."""
    rows, width = out.shape
    padding = np.int32(-1 if padding_id is None else padding_id)
    segment = None if splits is None else second_segment
    tables = (token_embeddings, positions, segment, padding, np.float32(scale))
    affine = (gain, bias, np.float32(eps))
    kernel(sources.embed(width, _is_bf16(token_embeddings), ELEMENTS[out.dtype.name]))(
        (math.ceil(rows * _WARP / _THREADS),),
        (_THREADS,),
        (texts.count, texts.offsets, splits, ids, *tables, *affine, np.int32(rows), out),
    )


def add(x: cupy.ndarray, residual: cupy.ndarray, out: cupy.ndarray) -> None:
    """`out` may be `residual`. Both are of the type of `x`, or FP32."""
    vectors = x.size // sources.WIDTH_MULTIPLE
    source = sources.add(_is_bf16(x), out.dtype == np.float32)
    blocks = math.ceil(vectors / _THREADS)
    kernel(source)((blocks,), (_THREADS,), (x, residual, np.int32(vectors), out))


def activate(values: cupy.ndarray, activation: Activation) -> None:
    """Apply an activation in place, in FP16 or BF16."""
    vectors = values.size // sources.WIDTH_MULTIPLE
    blocks = math.ceil(vectors / (_THREADS * sources.ACTIVATION_UNROLL))
    source = sources.activation(activation, _is_bf16(values))
    kernel(source)((blocks,), (_THREADS,), (values, np.int32(vectors)))


def gated_activation(
    x: cupy.ndarray, out: cupy.ndarray, activation: Activation, scale: float = 1.0
) -> None:
    width, vectors = (size // sources.WIDTH_MULTIPLE for size in (out.shape[1], out.size))
    kernel(sources.gated_activation(activation, _is_bf16(x)))(
        (math.ceil(vectors / _THREADS),),
        (_THREADS,),
        (x, np.int32(width), np.int32(vectors), np.float32(scale), out),
    )


def rotate(
    texts: Texts,
    qkv: cupy.ndarray,
    heads: Heads,
    cos_sin_cache: cupy.ndarray,
    gains: cupy.ndarray | None = None,
    eps: float = 0.0,
) -> None:
    """Apply RoPE in place, in FP16 or BF16. Lengths must lie within `cos_sin_cache`."""
    kernel(sources.rotate(heads, gains is not None, _is_bf16(qkv)))(
        (math.ceil(len(qkv) * _WARP / _THREADS),),
        (_THREADS,),
        (texts.count, texts.offsets, texts.prefixes, cos_sin_cache, gains, np.float32(eps), qkv),
    )


def norm(
    x: cupy.ndarray,
    out: cupy.ndarray | None,
    gain: cupy.ndarray,
    bias: cupy.ndarray | None,
    eps: float,
    *,
    residual: cupy.ndarray | None = None,
    accumulate: bool = False,
    fp8_out: cupy.ndarray | None = None,
    fp8_scale: float = 1.0,
    used_width: int | None = None,
) -> None:
    """The norm of `x`, or of `x + residual`, from any type to any. `out` may be either of them.

    With `accumulate`, it is added to `out`. Columns past `used_width` do not count, and must be
    zero in every input. With `fp8_out`, `out` may be None.
    """
    written = x if out is None else out
    rows, width = written.shape
    source = sources.norm(
        width,
        (ELEMENTS[x.dtype.name], ELEMENTS[written.dtype.name]),
        rms=bias is None,
        add=residual is not None,
        accumulate=accumulate,
        fp8=fp8_out is not None,
        used_width=used_width,
    )
    affine = (gain, bias, np.float32(eps))
    kernel(source)(
        (math.ceil(rows * _WARP / _THREADS),),
        (_THREADS,),
        (x, residual, *affine, np.int32(rows), out, fp8_out, np.float32(fp8_scale)),
    )


def quantise(values: cupy.ndarray, out: cupy.ndarray, fp8_scale: float) -> None:
    vectors = values.size // sources.WIDTH_MULTIPLE
    kernel(sources.quantise(_is_bf16(values)))(
        (math.ceil(vectors / _THREADS),),
        (_THREADS,),
        (values, np.int32(vectors), out, np.float32(fp8_scale)),
    )


def quantise_rows(
    x: cupy.ndarray,
    out: cupy.ndarray,
    scales: cupy.ndarray,
    gate: Activation | None = None,
    factor: float = 1.0,
) -> None:
    """Round rows to FP8, each with its FP32 scale. With `gate`, they are a gated activation's."""
    rows, width = out.shape
    kernel(sources.quantise_rows(width, gate, _is_bf16(x)))(
        (rows,), (sources.row_threads(width),), (x, np.float32(factor), out, scales)
    )


def allocate_tiles(max_tokens: int, max_texts: int) -> cupy.ndarray:
    return cupy.zeros((1 + max_tokens // sources.TILE_ROWS + max_texts, _TILE_WORDS), np.int32)


def plan_tiles(texts: Texts, tiles: cupy.ndarray, attended: cupy.ndarray | None = None) -> None:
    arguments = (texts.count, texts.offsets, texts.prefixes, attended, tiles)
    kernel(sources.plan_tiles())((1,), (_THREADS,), arguments)


def attention(
    tiles: cupy.ndarray,
    qkv: cupy.ndarray,
    out: cupy.ndarray,
    heads: Heads,
    fp8_scale: float = 1.0,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    bias: cupy.ndarray | None = None,
    prefixes: bool = False,
) -> None:
    """Run attention in FP16 or BF16, or into FP8. Rows past the last text are left as they are.

    `prefixes` says whether the tiles may be of texts that have them.
    """
    # Enough that a batch of long texts has a block for each tile. With short ones, blocks loop.
    blocks = math.ceil(1.5 * len(out) / sources.TILE_ROWS)
    in_bits = np.float32(math.log2(math.e) * (scale or heads.size**-0.5))
    reach, fp8 = 0 if bias is None else bias.shape[1] // 2, out.dtype == np.uint8
    source = sources.attention(
        heads.size, fp8, window, reach, causal=causal, bf16=_is_bf16(qkv), prefixes=prefixes
    )
    kernel(source)(
        (heads.queries * sources.attention_parts(heads.size), blocks),
        (sources.TILE_ROWS // 16 * _WARP,),
        (tiles, qkv, np.int32(heads.keys), in_bits, out, np.float32(fp8_scale), bias),
        shared_mem=source.shared_bytes,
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


def linear(
    x: cupy.ndarray,
    out: cupy.ndarray,
    weight: cupy.ndarray,
    bias: cupy.ndarray | None,
    activation: Activation = "identity",
    scale: float = 1.0,
    *,
    added: cupy.ndarray | None = None,
    accumulate: bool = False,
    places: cupy.ndarray | None = None,
    few_rows: bool = False,
) -> None:
    """Run a linear layer into FP16 or FP32. The number of rows never changes a row's result.

    Args:
        out: It may have spare columns, which are left alone or set to zero. In FP16 its width is
            a multiple of 8.
        added: An FP16 array of `out`'s shape, which is added to the result.
        accumulate: Whether the result is added to `out`, which must be FP32.
        places: Row `i` goes to row `places[i]`, or nowhere if that is negative.
        few_rows: Whether there are seldom more than some hundreds.
    """
    rows, (columns, depth), fp32 = len(x), weight.shape, out.dtype == np.float32
    sizes = map(np.int32, (rows, columns, out.shape[1]))
    epilogue = (bias, places, out, *sizes, added, np.int32(accumulate), np.float32(scale))
    if capability() == HOPPER:
        filling = (x for x in _TILES if math.prod(x.grid(rows, columns)) >= _ENOUGH_BLOCKS)
        tile = next(filling, _TILES[-1])
        source = sources.linear_hopper(activation, fp32, tile)
    elif few_rows and columns < _MANY_COLUMNS:
        tile = Tile(16, 8) if rows <= _SMALL_TILE_UP_TO_ROWS else Tile(32, 32)
        source = sources.linear_few(activation, fp32, tile)
    else:
        tile = Tile(sources.PRODUCT_TILE, sources.PRODUCT_TILE)
        source = sources.linear(activation, fp32)
    arguments = (x, weight, np.int32(depth), *epilogue)
    grid = tile.grid(rows, columns)
    kernel(source)(grid, (tile.threads,), arguments, shared_mem=source.shared_bytes)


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


def _is_bf16(array: cupy.ndarray) -> bool:
    return bool(array.dtype == np.uint16)


def _tiles(*sizes: int) -> tuple[int, ...]:
    return tuple(math.ceil(size / sources.PRODUCT_TILE) for size in sizes)


def _zero(array: cupy.ndarray) -> None:
    runtime.memsetAsync(array.data.ptr, 0, array.nbytes, cupy.cuda.get_current_stream().ptr)
