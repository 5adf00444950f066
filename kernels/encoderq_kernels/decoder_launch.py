"""Launches the kernels that `decoder_reference` defines, by the rules of `launch`.

`rows` is int32, with a `decoder_reference.ROW` in each row. One whose slot is negative is padding.
"""

import math
from typing import TypeAlias

import cupy
import numpy as np

from encoderq_kernels import decoder_sources, launch
from encoderq_kernels.decoder_reference import MAX_FED, Activation
from encoderq_kernels.decoder_sources import WIDE_THREADS, Tile
from encoderq_kernels.launch import kernel
from encoderq_kernels.sources import HOPPER, PRODUCT_TILE, THREADS, WIDTH_MULTIPLE

Array: TypeAlias = cupy.ndarray

_WARP = 32
# A projection into this many columns fills the GPU with large tiles, however few its rows.
_MANY_COLUMNS = 16_384
_SMALL_TILE_UP_TO_ROWS = 64
# On Hopper, the first of these that gives most multiprocessors a block is the fastest.
_TILES = [Tile(128, 128, 256, stages=3), Tile(64, 64, 128, stages=4), Tile(64, 32, 128, stages=8)]
_ENOUGH_BLOCKS = 90


def log_mel(samples: Array, filters: Array, out: Array) -> None:
    """Compute a window's log-mel features. `filters` and `out` are FP32."""
    frames, mels = out.shape
    arguments = (samples, np.int32(len(samples)), filters, np.int32(mels), out)
    kernel(decoder_sources.log_mel())((frames,), (THREADS,), arguments)
    kernel(decoder_sources.level_mel())((1,), (WIDE_THREADS,), (out, np.int32(out.size)))


def unfold(x: Array, frames: int, out: Array) -> None:
    sizes = _ints(frames, len(x) // len(out), x.shape[1])
    kernel(decoder_sources.unfold(x.dtype == np.float32))((len(out),), (THREADS,), (x, *sizes, out))


def look_up(ids: Array, table: Array, out: Array) -> None:
    embed_rows(ids.reshape(-1, 1), table, None, out)


def embed_rows(rows: Array, words: Array, positions: Array | None, out: Array) -> None:
    arguments = (rows, np.int32(rows.shape[1]), words, positions, np.int32(out.shape[1]), out)
    kernel(decoder_sources.look_up())((len(out),), (THREADS,), arguments)


def pre_norm(x: Array, gain: Array, bias: Array | None, eps: float, out: Array) -> None:
    rows, width = out.shape
    kernel(decoder_sources.pre_norm(width))(
        (math.ceil(rows * _WARP / THREADS),),
        (THREADS,),
        (x, gain, bias, np.float32(eps), np.int32(rows), out),
    )


def project(
    x: Array,
    weight: Array,
    bias: Array | None,
    out: Array,
    *,
    activation: Activation = "identity",
    scale: float = 1.0,
    add: bool = False,
    places: Array | None = None,
    few_rows: bool = False,
) -> None:
    """Run a linear layer into FP16 or FP32. The number of rows never changes a row's result."""
    rows, (columns, depth), fp32 = len(x), weight.shape, out.dtype == np.float32
    sizes = _ints(rows, columns, add)
    arguments = (x, weight, np.int32(depth), bias, places, out, *sizes, np.float32(scale))
    if launch.capability() == HOPPER:
        filling = (x for x in _TILES if math.prod(x.grid(rows, columns)) >= _ENOUGH_BLOCKS)
        tile = next(filling, _TILES[-1])
        source = decoder_sources.project_together(activation, fp32, tile)
    elif few_rows and columns < _MANY_COLUMNS:
        tile = Tile(16, 8) if rows <= _SMALL_TILE_UP_TO_ROWS else Tile(32, 32)
        source = decoder_sources.project_few(activation, fp32, tile)
    else:
        tile, source = Tile(PRODUCT_TILE, PRODUCT_TILE), decoder_sources.project(activation, fp32)
    function = kernel(source, tile.shared_bytes)
    function(tile.grid(rows, columns), (tile.threads,), arguments, shared_mem=tile.shared_bytes)


def gated_activation(x: Array, scale: float, out: Array) -> None:
    width, vectors = (size // WIDTH_MULTIPLE for size in (out.shape[1], out.size))
    arguments = (x, *_ints(width, vectors), np.float32(scale), out)
    kernel(decoder_sources.gated_activation())(
        (math.ceil(vectors / THREADS),), (THREADS,), arguments
    )


def attend_texts(tiles: Array, qkv: Array, heads: int, bias: Array | None, out: Array) -> None:
    """Run the encoder's attention. `tiles` are those of `launch.plan_tiles`."""
    launch.attention(tiles, qkv, out, heads, bias=bias)


def keep_accepted(rows: Array, cache: Array) -> None:
    layers, slots, places, width = cache.shape
    arguments = (rows, cache, *_ints(slots, places, width // WIDTH_MULTIPLE))
    kernel(decoder_sources.keep_accepted())((len(rows), layers), (MAX_FED,), arguments)


def attend_self(
    rows: Array, qkv: Array, cache: Array, heads: int, bias: Array | None, out: Array
) -> None:
    reach = np.int32(0 if bias is None else bias.shape[1] - 1)
    kernel(decoder_sources.attend_cache(out.shape[1] // heads, is_self=True))(
        (heads, len(rows)),
        (MAX_FED,),
        (rows, qkv, cache, np.int32(cache.shape[1]), bias, reach, out),
    )


def attend_encoded(rows: Array, queries: Array, cache: Array, heads: int, out: Array) -> None:
    arguments = (rows, queries, cache, np.int32(cache.shape[1]), None, np.int32(0), out)
    source = decoder_sources.attend_cache(out.shape[1] // heads, is_self=False)
    kernel(source)((heads, len(rows)), (MAX_FED,), arguments)


def argmax(rows: Array, logits: Array, allowed: Array, watched: int | None, out: Array) -> None:
    """Pick each row's token. `out` is int32, with a `decoder_reference.CHOICE` in each row."""
    words, number = _ints(logits.shape[1], -1 if watched is None else watched)
    arguments = (rows, logits, words, allowed, number, out)
    kernel(decoder_sources.argmax())((len(rows),), (WIDE_THREADS,), arguments)


def _ints(*numbers: int) -> list[np.int32]:
    return list(map(np.int32, numbers))
