"""The NumPy reference of each kernel for audio, and for a decoder's cached step.

Each writes into `out`, as its kernel does, so that one pass is written for both.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from encoderq_kernels.reference import Floats, Ints

#: The most tokens that one sequence is fed in a step.
MAX_FED = 128
MASK_WORDS = MAX_FED // 32

#: One fed token. A sequence's rows are adjacent, and `number` counts them from 0.
#:
#: It sees the `past` tokens in its slot's cache, and those of its sequence's rows that `mask`
#: names: bit `j % 32` of word `j // 32` is row `j`. They have consecutive positions and end in
#: itself. It also sees the `encoded` states of its slot. `rule` is a row of `argmax`'s `allowed`,
#: and `earliest` the first timestamp token that may follow, or 0 in a text with no timestamps.
#: Before the step, the last `moved` of the `past` tokens still lie at `moved_from`.
ROW = np.dtype(
    [
        *((name, np.int32) for name in ("id", "position", "rule", "earliest", "number")),
        *((name, np.int32) for name in ("slot", "past", "encoded", "moved", "moved_from")),
        ("mask", np.int32, MASK_WORDS),
    ]
)
#: The likeliest token that may follow a row, or -1 if a logit is not finite; the logarithm of
#: its probability among those that may; and the probability of the watched token, among all.
CHOICE = np.dtype([("id", np.int32), ("log_probability", np.float32), ("watched", np.float32)])

Rows = NDArray[np.void]

FFT_SAMPLES, HOP_SAMPLES = 400, 160
_LEAST_POWER, _DECADES = 1e-10, 8


def log_mel(samples: NDArray[np.int16], filters: Floats, out: Floats) -> None:
    """Whisper's features, `[frames, mels]`, of `samples` and the silence that fills the frames."""
    padded = np.zeros(len(out) * HOP_SAMPLES, np.float32)
    padded[: len(samples)] = samples / 32768
    padded = np.pad(padded, FFT_SAMPLES // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, FFT_SAMPLES)[::HOP_SAMPLES][:-1]
    spectrum = np.fft.rfft(frames * np.hanning(FFT_SAMPLES + 1)[:-1])
    logs = np.log10(np.maximum(abs(spectrum) ** 2 @ filters, _LEAST_POWER))
    out[:] = (np.maximum(logs, logs.max() - _DECADES) + 4) / 4


def unfold(x: Floats, frames: int, out: Floats) -> None:
    """Puts each frame between its neighbours, which makes a convolution a product.

    `x` holds clips of `frames` rows. If `out` has half as many rows, it takes every other frame.
    """
    padded = np.pad(x.reshape(-1, frames, x.shape[1]), [(0, 0), (1, 1), (0, 0)])
    stride = len(x) // len(out)
    parts = [padded[:, shift : shift + frames : stride] for shift in range(3)]
    out[:] = np.concatenate(parts, axis=2).reshape(out.shape)


def embed_rows(rows: Rows, token_embeddings: Floats, positions: Floats | None, out: Floats) -> None:
    out[:] = token_embeddings[rows["id"]]
    if positions is not None:
        out += positions[rows["position"]]


def keep_accepted(rows: Rows, cache: Floats) -> None:
    """Move accepted guesses into place in `cache`, `[layers, slots, places, keys and values]`."""
    for row in rows[(rows["moved"] > 0) & (rows["number"] == 0)]:
        slot, past, count, source = (row[x] for x in ("slot", "past", "moved", "moved_from"))
        cache[:, slot, past - count : past] = cache[:, slot, source : source + count]


def attend_self(
    rows: Rows, qkv: Floats, cache: Floats, heads: int, bias: Floats | None, out: Floats
) -> None:
    """Run self-attention, storing each row's key and value in `cache` at `past + number`.

    `bias[head, n]` is for a key that is `n` places before its query. Its end goes on.
    """
    width = out.shape[1]
    for span in _sequences(rows):
        own = rows[span]
        slot, past = own[0]["slot"], own[0]["past"]
        cache[slot, past : past + len(own)] = qkv[span, width:]
        added = np.zeros((1, len(own), past + len(own)), np.float32)
        added[0, :, past:][~unpack_masks(own["mask"])[:, : len(own)]] = -np.inf
        if bias is not None:
            distances = own["position"][:, None] - np.concatenate(
                [np.arange(past), own["position"]]
            )
            added = added + bias[:, distances.clip(0, bias.shape[1] - 1)]
        out[span] = _attend(qkv[span, :width], cache[slot, : past + len(own)], heads, added)


def attend_encoded(rows: Rows, queries: Floats, cache: Floats, heads: int, out: Floats) -> None:
    """Cross-attention. `cache` is one layer's, with the keys and values of the encoder's states."""
    for span in _sequences(rows):
        row = rows[span.start]
        out[span] = _attend(queries[span], cache[row["slot"], : row["encoded"]], heads, None)


def argmax(
    rows: Rows,
    logits: Floats,
    allowed: NDArray[np.bool_],
    watched: int | None,
    first_time: int,
    out: NDArray[np.void],
) -> None:
    """Greedy search. Of equal logits the first wins.

    Tokens from `first_time` on are timestamps. In a text that has them, one must follow if they
    are likelier, all together, than any other token.
    """
    words, earliest = np.arange(logits.shape[1]), rows["earliest"][:, None]
    is_time = words >= first_time
    scores = np.where(allowed[rows["rule"]] & ~(is_time & (words < earliest)), logits, -np.inf)
    shares = np.exp(scores - scores.max(axis=1, keepdims=True))
    is_due = shares[:, first_time:].sum(axis=1) > shares[:, :first_time].max(axis=1)
    is_due &= rows["earliest"] > 0
    shares[is_due, :first_time], scores[is_due, :first_time] = 0, -np.inf
    out["id"] = np.where(np.isfinite(logits).all(axis=1), scores.argmax(axis=1), -1)
    out["log_probability"] = np.log(shares.max(axis=1) / shares.sum(axis=1))
    out["watched"] = 0
    if watched is not None:
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        out["watched"] = weights[:, watched] / weights.sum(axis=1)


def pack_masks(visible: NDArray[np.bool_]) -> Ints:
    """From `[rows, rows]` to `[rows, MASK_WORDS]`."""
    padded = np.pad(visible, [(0, 0), (0, MAX_FED - visible.shape[1])])
    return np.packbits(padded, axis=1, bitorder="little").view("<i4")


def unpack_masks(masks: Ints) -> NDArray[np.bool_]:
    octets = np.ascontiguousarray(masks, "<i4").view(np.uint8)
    return np.unpackbits(octets, axis=1, bitorder="little").view(np.bool_)


def _sequences(rows: Rows) -> Iterator[slice]:
    for start, end in pairwise([*np.flatnonzero(rows["number"] == 0).tolist(), len(rows)]):
        yield slice(start, end)


def _attend(queries: Floats, pairs: Floats, heads: int, added: Floats | None) -> Floats:
    q = queries.reshape(len(queries), heads, -1).transpose(1, 0, 2)
    k, v = pairs.reshape(len(pairs), 2, heads, -1).transpose(1, 2, 0, 3)
    scores = q @ k.transpose(0, 2, 1) / math.sqrt(q.shape[2])
    if added is not None:
        scores += added
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    return np.asarray((weights @ v).transpose(1, 0, 2).reshape(queries.shape))
