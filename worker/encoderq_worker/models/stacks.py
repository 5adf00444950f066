"""An encoder-decoder's weights. Its encoder is a `Network`; only its decoder stands apart."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from encoderq_kernels.reference import Activation
from encoderq_worker.models.network import Embeddings, Network, equal_heads
from encoderq_worker.models.weights import Matrix, TensorRef, Weight


class LinearWeights(NamedTuple):
    weight: Matrix
    bias: Weight | None = None


class NormWeights(NamedTuple):
    """A layer norm, or with no bias a root-mean-square norm."""

    gain: Weight
    bias: Weight | None
    eps: float


class Sublayer(NamedTuple):
    """Adds `out(f(into(norm(x))))` to `x`, where `f` is attention or an activation."""

    norm: NormWeights
    into: LinearWeights
    out: LinearWeights


class Block(NamedTuple):
    #: `into` gives queries, keys and values. Scores are divided by the root of a head's size.
    attention: Sublayer
    feed_forward: Sublayer
    #: In a decoder. `into` gives the queries, and `memory` the keys and values.
    cross_attention: Sublayer | None = None
    memory: LinearWeights | None = None


class Stack(NamedTuple):
    """Blocks that normalise before each of their parts, around a residual stream in FP32."""

    blocks: tuple[Block, ...]
    norm: NormWeights
    heads: int
    activation: Activation
    #: Whether the feed-forward gives two halves, of which the activated one scales the other.
    is_gated: bool = False
    #: The feed-forward's inner values are held divided by this, so that they fit FP16.
    headroom: float = 1.0
    #: Added to the inputs, by position.
    positions: Weight | None = None
    #: Added to the scores, by distance: as `reference.attention` or `attend_self` has it.
    bias: Weight | None = None

    @property
    def inner_width(self) -> int:
        """The width of all the heads together."""
        return int(self.blocks[0].attention.out.weight.shape[1])

    def as_encoder(self, token_embeddings: Matrix) -> Network:
        net = Network(Embeddings(token_embeddings), has_fp32_residual=True)
        x, heads = net.input, equal_heads(self.inner_width, self.heads)
        for attention, feed_forward, *_ in self.blocks:
            y = net.linear(net.norm(x, *attention.norm), *attention.into)
            x = net.add(net.linear(net.attention(y, heads, bias=self.bias), *attention.out), x)
            y, shrink = net.norm(x, *feed_forward.norm), 1 / self.headroom
            if self.is_gated:
                y = net.gated_activation(net.linear(y, *feed_forward.into), self.activation, shrink)
            else:
                # Only T5 has headroom, and its ReLU may as well come after the scale.
                y = net.activate(net.linear(y, *feed_forward.into, shrink), self.activation)
            x = net.add(net.linear(y, *feed_forward.out, self.headroom), x)
        net.norm(x, *self.norm)
        return net


class AudioFrontend(NamedTuple):
    """From samples to the encoder's input: mel filters, then two convolutions as products."""

    filters: Weight
    first: LinearWeights
    second: LinearWeights


class Stacks(NamedTuple):
    #: For audio, its token ids are positions, and `audio_frontend` adds to their embeddings.
    encoder: Network
    token_embeddings: Matrix
    decoder: Stack
    #: From the decoder's state to logits. None if `token_embeddings` does that too.
    head: Matrix | None
    audio_frontend: AudioFrontend | None = None


def map_weights(part: Any, change: Callable[[Matrix], Any]) -> Any:
    """The same tuples, with each weight changed. A `Network` is left as it is."""
    if isinstance(part, np.ndarray | TensorRef):
        return change(part)
    if isinstance(part, tuple):
        return getattr(part, "_make", tuple)(map_weights(each, change) for each in part)
    return part


class TimeRules(NamedTuple):
    """For a text with timestamps: the first of their tokens, and the numbers of four rules."""

    first_id: int
    #: They allow the first timestamp; no timestamp; no text; and both.
    opening: int
    text: int
    time: int
    either: int


@dataclass(frozen=True, eq=False, kw_only=True)
class GenerationConfig:
    """What greedy search starts from, may choose, and ends at."""

    start_id: int
    end_id: int
    #: For each rule, the tokens that it allows.
    allowed: NDArray[np.bool_]
    #: For each position that the decoder has, the rule for the token after it.
    rules: NDArray[np.int32]
    #: The token whose probability is reported.
    watched_id: int | None = None
    time_rules: TimeRules | None = None

    @property
    def positions(self) -> int:
        return len(self.rules)
