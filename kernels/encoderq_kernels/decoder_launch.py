"""Launches the kernels that `decoder_reference` defines, by the rules of `launch`.

`rows` is int32, with a `decoder_reference.ROW` in each row. One whose slot is negative is padding.
"""

from typing import TypeAlias

import cupy
import numpy as np

from encoderq_kernels import decoder_sources
from encoderq_kernels.decoder_reference import MAX_FED
from encoderq_kernels.decoder_sources import WIDE_THREADS
from encoderq_kernels.launch import kernel
from encoderq_kernels.sources import THREADS, WIDTH_MULTIPLE

Array: TypeAlias = cupy.ndarray


def log_mel(samples: Array, filters: Array, out: Array) -> None:
    """Compute a window's log-mel features. `filters` and `out` are FP32."""
    frames, mels = out.shape
    arguments = (samples, np.int32(len(samples)), filters, np.int32(mels), out)
    kernel(decoder_sources.log_mel())((frames,), (THREADS,), arguments)
    kernel(decoder_sources.level_mel())((1,), (WIDE_THREADS,), (out, np.int32(out.size)))


def unfold(x: Array, frames: int, out: Array) -> None:
    sizes = _ints(frames, len(x) // len(out), x.shape[1])
    kernel(decoder_sources.unfold(x.dtype == np.float32))((len(out),), (THREADS,), (x, *sizes, out))


def embed_rows(rows: Array, words: Array, positions: Array | None, out: Array) -> None:
    arguments = (rows, np.int32(rows.shape[1]), words, positions, np.int32(out.shape[1]), out)
    kernel(decoder_sources.look_up())((len(out),), (THREADS,), arguments)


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


def argmax(
    rows: Array, logits: Array, allowed: Array, watched: int | None, first_time: int, out: Array
) -> None:
    """Pick each row's token. `out` is int32, with a `decoder_reference.CHOICE` in each row."""
    words, *tokens = _ints(logits.shape[1], -1 if watched is None else watched, first_time)
    arguments = (rows, logits, words, allowed, *tokens, out)
    kernel(decoder_sources.argmax())((len(rows),), (WIDE_THREADS,), arguments)


def _ints(*numbers: int) -> list[np.int32]:
    return list(map(np.int32, numbers))
