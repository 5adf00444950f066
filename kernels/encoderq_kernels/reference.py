"""The NumPy reference of each kernel: its definition, in the precision of its arguments."""

import math
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.int32]

PoolingMode = Literal["mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
POOLING_MODES: tuple[PoolingMode, ...] = get_args(PoolingMode)

Activation = Literal["identity", "tanh", "relu", "gelu", "sigmoid", "silu", "gelu_tanh"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)

_FEW_ROWS = 160

#: One entry of a sparse vector.
TERM = np.dtype([("index", np.int32), ("value", np.float32)])


class Heads(NamedTuple):
    """The numbers of attention heads, and the size of each. Groups of queries share a key's."""

    queries: int
    keys: int
    size: int

    @property
    def width(self) -> int:
        """The width of the queries, and so of attention's output."""
        return self.queries * self.size

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.keys) * self.size


class SparsePooling(NamedTuple):
    """SPLADE: a word's weight in a text is the `reduce` of `log(1 + relu(logit))` over its tokens.

    The activation `log1p_relu` takes the logarithm twice.
    """

    reduce: Literal["max", "sum"] = "max"
    activation: Literal["relu", "log1p_relu"] = "relu"


def places(offsets: Ints) -> Ints:
    """Each token's place in its own text, from 0."""
    return np.arange(offsets[-1], dtype=np.int32) - np.repeat(offsets[:-1], np.diff(offsets))


def norm(x: Floats, gain: Floats, bias: Floats | None, eps: float) -> Floats:
    """A layer norm of the last axis, or with no `bias` a root-mean-square norm."""
    centred = x if bias is None else x - x.mean(axis=-1, keepdims=True)
    variance = np.einsum("...w,...w->...", centred, centred)[..., None] / x.shape[-1]
    scaled = centred / np.sqrt(variance + eps) * gain
    return np.asarray(scaled if bias is None else scaled + bias)


def embed(
    offsets: Ints,
    ids: Ints,
    *,
    token_embeddings: Floats,
    positions: Floats | None = None,
    gain: Floats | None = None,
    bias: Floats | None = None,
    eps: float = 0.0,
    scale: float = 1.0,
    padding_id: int | None = None,
    second_segment: Floats | None = None,
    splits: Ints | None = None,
) -> Floats:
    """Embed tokens. With a `padding_id`, that token has position 0 and the others count from 1.

    `second_segment` is added to each text's tokens from its split on, unless the split is 0. With
    a `gain`, the sum goes through a layer norm. `scale` is for the tokens' own rows.
    """
    rows, place, lengths = token_embeddings[ids], places(offsets), np.diff(offsets)
    if scale != 1:
        rows *= scale
    if second_segment is not None and splits is not None:
        split = np.repeat(splits, lengths)
        rows[(split > 0) & (place >= split)] += second_segment
    if padding_id is not None:
        counted = np.concatenate([[0], np.cumsum(ids != padding_id)])
        place = (counted[1:] - np.repeat(counted[offsets[:-1]], lengths)) * (ids != padding_id)
    rows = rows if positions is None else rows + positions[place]
    return rows if gain is None else norm(rows, gain, bias, eps)


def gelu(x: Floats) -> Floats:
    """GELU as in activations.cuh, within 1.5e-7. NumPy has no erf, and Python's is too slow."""
    size = abs(x)
    t = 1 / (1 + 0.3275911 * math.sqrt(0.5) * size)
    tail = 1.061405429 * t
    for factor in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        tail += factor
        tail *= t
    tail *= np.exp(-0.5 * x * x)
    return np.asarray(np.maximum(x, 0) - 0.5 * size * tail)


def activate(x: Floats, activation: Activation) -> Floats:
    match activation:
        case "identity":
            return x
        case "tanh":
            return np.tanh(x)
        case "relu":
            return np.maximum(x, 0)
        case "gelu":
            return gelu(x)
        case "sigmoid":
            return np.exp(-np.logaddexp(0, -x))
        case "silu":
            return x * activate(x, "sigmoid")
        case "gelu_tanh":
            inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
            return np.asarray(0.5 * x * (1 + np.tanh(inner)))


def linear(
    x: Floats,
    weight: Floats,
    bias: Floats | None,
    activation: Activation = "identity",
    scale: float = 1.0,
) -> Floats:
    """`scale * activation(x @ weight.T + bias)`."""
    # BLAS streams the weights faster when they are the left operand.
    y: Floats = (weight @ x.T).T if len(x) <= _FEW_ROWS else x @ weight.T
    y = activate(y if bias is None else y + bias, activation)
    return y if scale == 1 else y * scale


def gated_activation(x: Floats, activation: Activation, scale: float = 1.0) -> Floats:
    """The activation of a row's first half, times its second half and `scale`."""
    gates, values = np.split(x, 2, axis=1)
    return scale * activate(gates, activation) * values


def rotate(
    offsets: Ints,
    qkv: Floats,
    heads: Heads,
    cos_sin_cache: Floats,
    gains: Floats | None = None,
    eps: float = 0.0,
) -> Floats:
    """Turn each query and key by its place. Number `i` of a head pairs with `i + size / 2`.

    `cos_sin_cache` is `[places, 2, size / 2]`: the cosines, then the sines. With `gains`, which are
    the queries' and the keys', each head first goes through a root-mean-square norm.
    """
    cos, sin = cos_sin_cache[places(offsets)].transpose(1, 0, 2)[:, :, None]
    rows = qkv.reshape(len(qkv), -1, heads.size)
    turning, values = np.split(rows, [heads.queries + heads.keys], axis=1)
    if gains is not None:
        turning = norm(turning, np.repeat(gains, [heads.queries, heads.keys], axis=0), None, eps)
    a, b = np.split(turning, 2, axis=2)
    turned = np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2)
    return np.concatenate([turned, values], axis=1).reshape(qkv.shape)


def plan_tiles(offsets: Ints, rows: int) -> list[tuple[int, int, int]]:
    """Each attention tile: its text's start and length, and its first query."""
    return [
        (start, end - start, first)
        for start, end in pairwise(offsets.tolist())
        for first in range(0, end - start, rows)
    ]


def distances(length: int) -> Ints:
    """How far each key comes after each query, as `[query, key]`."""
    place = np.arange(length, dtype=np.int32)
    return place - place[:, None]


def spread_bias(bias: Floats, length: int) -> Floats:
    """From `[heads, 2 * reach + 1]` by distance to `[heads, query, key]`. Its ends go on."""
    reach = bias.shape[1] // 2
    return bias[:, distances(length).clip(-reach, reach) + reach]


def attention(
    offsets: Ints,
    qkv: Floats,
    heads: Heads,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    bias: Floats | None = None,
    attended: Ints | None = None,
) -> Floats:
    """Self-attention within each text. A row of `qkv` is its queries, keys and values in turn.

    Scores are multiplied by `scale`, by default one over the root of a head's size, and `bias` is
    then added. A query sees the keys up to `window` places away, and if `causal` none after itself.
    Only a text's first `attended` tokens are keys, unless that number is 0.
    """
    out = np.empty((offsets[-1], heads.width), qkv.dtype)
    for text, (start, end) in enumerate(pairwise(offsets)):
        rows = qkv[start:end].reshape(end - start, -1, heads.size).transpose(1, 0, 2)
        q, k, v = np.split(rows, [heads.queries, heads.queries + heads.keys])
        k, v = (np.repeat(each, heads.queries // heads.keys, axis=0) for each in (k, v))
        scores = q @ k.transpose(0, 2, 1)
        scores *= scale or heads.size**-0.5
        if bias is not None:
            scores += spread_bias(bias, end - start)
        if window is not None:
            scores[:, abs(distances(end - start)) > window] = -np.inf
        if causal:
            scores[:, distances(end - start) > 0] = -np.inf
        if attended is not None and attended[text]:
            scores[:, :, attended[text] :] = -np.inf
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        out[start:end] = (weights @ v).transpose(1, 0, 2).reshape(end - start, -1)
    return out


def unit_length(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))


def pool(
    offsets: Ints, normalize: Ints, hidden: Floats, mode: PoolingMode, skips: Ints | None = None
) -> Floats:
    """One vector a text, of unit length where `normalize` is not zero.

    Each text's first `skips` tokens are left out. At least one must remain.
    """
    hidden, place = hidden[: offsets[-1]], places(offsets)
    if skips is not None:
        kept = place >= np.repeat(skips, np.diff(offsets))
        hidden, place = hidden[kept], place[kept]
        offsets = offsets - np.cumsum([0, *skips], dtype=np.int32)
    starts, lengths = offsets[:-1], np.diff(offsets).astype(hidden.dtype)[:, None]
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
            weights = (place + 1).astype(hidden.dtype)[:, None]
            pooled = np.add.reduceat(hidden * weights, starts) / np.add.reduceat(weights, starts)
    return normalize_rows(normalize, pooled)


def normalize_rows(normalize: Ints, vectors: Floats) -> Floats:
    return np.where(normalize[:, None], unit_length(vectors), vectors)


def pool_sparse(offsets: Ints, logits: Floats, pooling: SparsePooling) -> Floats:
    """Pool SPLADE's weights into `[texts, words]`, which is mostly zero."""
    weights = np.maximum(logits[: offsets[-1]], 0)
    if pooling.reduce == "max":
        # The logarithm keeps the order, so it need only be taken of the greatest.
        weights = np.stack([weights[start:end].max(axis=0) for start, end in pairwise(offsets)])
    weights = np.log1p(np.log1p(weights) if pooling.activation == "log1p_relu" else weights)
    return weights if pooling.reduce == "max" else np.add.reduceat(weights, offsets[:-1])


def list_terms(weights: Floats) -> NDArray[np.void]:
    """The entries of one vector that are not zero, in order."""
    (indices,) = weights.nonzero()
    terms = np.empty(len(indices), TERM)
    terms["index"], terms["value"] = indices, weights[indices]
    return terms


#: The largest finite value of the E4M3 form.
LARGEST = 448.0


def quantise(values: Floats, scale: float | Floats) -> NDArray[np.uint8]:
    """Round `values * scale` to FP8. What is too large for it becomes NaN."""
    scaled = np.multiply(values, scale, dtype=np.float32)
    scaled[np.abs(scaled) > LARGEST] = np.nan
    return scaled.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def quantise_rows(values: Floats) -> tuple[NDArray[np.uint8], Floats]:
    """Round each row to FP8 with a scale of its own. The rows times their scales restore it."""
    # A little under the largest, so that rounding cannot pass it.
    scales = np.abs(values).max(axis=1, keepdims=True, initial=1e-20) / (0.999 * LARGEST)
    return quantise(values, 1 / scales), scales
