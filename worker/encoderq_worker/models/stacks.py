"""An encoder-decoder's weights: two stacks of blocks that normalise before each of their parts."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.models.weights import Weight


class LinearWeights(NamedTuple):
    weight: Weight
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
    blocks: tuple[Block, ...]
    norm: NormWeights
    heads: int
    #: Added to the inputs, by position.
    positions: Weight | None = None
    #: Added to the scores, by distance: as `reference.attention` or `attend_self` has it.
    bias: Weight | None = None

    @property
    def inner_width(self) -> int:
        """The width of all the heads together."""
        return int(self.blocks[0].attention.out.weight.shape[1])


class AudioFrontend(NamedTuple):
    """From samples to the encoder's input: mel filters, then two convolutions as products."""

    filters: Weight
    first: LinearWeights
    second: LinearWeights


class Stacks(NamedTuple):
    token_embeddings: Weight
    encoder: Stack
    decoder: Stack
    #: From the decoder's state to logits. None if `token_embeddings` does that too.
    head: Weight | None
    activation: Literal["relu", "gelu", "gated-gelu"]
    #: The feed-forward's inner values are held divided by this, so that they fit FP16.
    headroom: float = 1.0
    audio_frontend: AudioFrontend | None = None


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

    @property
    def positions(self) -> int:
        return len(self.rules)
