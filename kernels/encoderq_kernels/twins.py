"""The NumPy twin of each kernel: its definition, in the precision of its arguments."""

import math
from itertools import pairwise
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.int32]

PoolingMode = Literal["mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
POOLING_MODES: tuple[PoolingMode, ...] = get_args(PoolingMode)


def places(offsets: Ints) -> Ints:
    """Each token's place in its own text, from 0."""
    return np.arange(offsets[-1], dtype=np.int32) - np.repeat(offsets[:-1], np.diff(offsets))


def layer_norm(x: Floats, gain: Floats, bias: Floats, eps: float) -> Floats:
    centred = x - x.mean(axis=1, keepdims=True)
    variance = np.einsum("tw,tw->t", centred, centred)[:, None] / x.shape[1]
    return np.asarray(centred / np.sqrt(variance + eps) * gain + bias)


def embed(
    offsets: Ints,
    ids: Ints,
    *,
    words: Floats,
    positions: Floats,
    gain: Floats,
    bias: Floats,
    eps: float,
) -> Floats:
    return layer_norm(words[ids] + positions[places(offsets)], gain, bias, eps)


def gelu(x: Floats) -> Floats:
    erf = np.vectorize(math.erf, otypes=[x.dtype])
    return np.asarray(0.5 * x * (1 + erf(x / math.sqrt(2))))


def plan_tiles(offsets: Ints, rows: int) -> list[tuple[int, int, int]]:
    """Each attention tile: its text's start and length, and its first query."""
    return [
        (start, end - start, first)
        for start, end in pairwise(offsets.tolist())
        for first in range(0, end - start, rows)
    ]


def attention(offsets: Ints, qkv: Floats, heads: int) -> Floats:
    """Self-attention within each text. A row of `qkv` is its queries, keys and values in turn."""
    width = qkv.shape[1] // 3
    out = np.empty((offsets[-1], width), qkv.dtype)
    for start, end in pairwise(offsets):
        q, k, v = qkv[start:end].reshape(end - start, 3, heads, -1).transpose(1, 2, 0, 3)
        scores = q @ k.transpose(0, 2, 1) / math.sqrt(width // heads)
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        out[start:end] = (weights @ v).transpose(1, 0, 2).reshape(end - start, width)
    return out


def unit_length(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))


def pool(offsets: Ints, normalize: Ints, hidden: Floats, mode: PoolingMode) -> Floats:
    """One vector a text, of unit length where `normalize` is not zero. No text may be empty."""
    starts, lengths = offsets[:-1], np.diff(offsets).astype(hidden.dtype)[:, None]
    hidden = hidden[: offsets[-1]]
    match mode:
        case "cls":
            pooled = hidden[starts]
        case "lasttoken":
            pooled = hidden[offsets[1:] - 1]
        case "max":
            pooled = np.maximum.reduceat(hidden, starts)
        case "mean":
            pooled = np.add.reduceat(hidden, starts) / lengths
        case "mean_sqrt_len_tokens":
            pooled = np.add.reduceat(hidden, starts) / np.sqrt(lengths)
        case "weightedmean":
            weights = (places(offsets) + 1).astype(hidden.dtype)[:, None]
            pooled = np.add.reduceat(hidden * weights, starts) / (lengths * (lengths + 1) / 2)
    return np.where(normalize[:, None], unit_length(pooled), pooled)
