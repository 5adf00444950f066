"""T5, and T5 1.1 and Flan-T5, whose feed-forward is gated."""

import math
from functools import cached_property

import numpy as np

from encoderq_kernels.reference import Activation
from encoderq_worker.core.errors import ModelError, one_of
from encoderq_worker.models.architectures.base import EncoderDecoder
from encoderq_worker.models.stacks import (
    Block,
    GenerationConfig,
    LinearWeights,
    NormWeights,
    Stack,
    Stacks,
    Sublayer,
)
from encoderq_worker.models.weights import TensorRef, Weight, stacked

# Its positions are relative, so this is only what it was trained with, and what a slot holds.
_TOKENS = 512
# It was trained in bfloat16, and its feed-forward's values can pass FP16's 65,504.
_HEADROOM = 64.0


class T5(EncoderDecoder):
    prefix = ""
    tokenizer = "T5Tokenizer"
    fixed = {}  # noqa: RUF012 (the base class says that it is a ClassVar)
    tasks = ("generate", "encode")

    @property
    def positions(self) -> int:
        return int(self.config.get("n_positions", _TOKENS))

    @cached_property
    def search(self) -> GenerationConfig:
        return GenerationConfig(
            start_id=int(self.generation.get("decoder_start_token_id", 0)),
            end_id=int(self.generation.get("eos_token_id", 1)),
            allowed=np.ones((1, self.config["vocab_size"]), np.bool_),
            rules=np.zeros(1 + _TOKENS, np.int32),
        )

    def stacks(self) -> Stacks:
        if not self.weights.has("decoder.final_layer_norm.weight"):
            raise ModelError("this T5 was saved without its decoder, which is not supported")
        layers, shape = self.config["num_layers"], (self.config["vocab_size"], self.width)
        # A tied head's input is scaled too, which changes no choice.
        has_head = self.weights.has("lm_head.weight")
        words = self.weights.matrix("shared.weight", *shape)
        return Stacks(
            encoder=self._stack("encoder", layers).as_encoder(words),
            token_embeddings=words,
            decoder=self._stack("decoder", self.config.get("num_decoder_layers") or layers),
            head=self.weights.matrix("lm_head.weight", *shape) if has_head else None,
        )

    @property
    def _is_gated(self) -> bool:
        kind = self.config.get("feed_forward_proj", "relu")
        return one_of(("relu", "gated-gelu"), kind, "feed_forward_proj") != "relu"

    def _stack(self, side: str, layers: int) -> Stack:
        blocks = tuple(self._block(f"{side}.block.{n}.layer", side) for n in range(layers))
        norm = self._norm(f"{side}.final_layer_norm")
        activation: Activation = "gelu_tanh" if self._is_gated else "relu"
        feed_forward = activation, self._is_gated, _HEADROOM
        return Stack(blocks, norm, self.config["num_heads"], *feed_forward, bias=self._bias(side))

    def _block(self, name: str, side: str) -> Block:
        q, k, v, out = self._attention(f"{name}.0.SelfAttention")
        own = Sublayer(
            self._norm(f"{name}.0.layer_norm"),
            LinearWeights(stacked([q, k, v])),
            LinearWeights(out),
        )
        if side == "encoder":
            return Block(own, self._feed_forward(f"{name}.1"))
        q, k, v, out = self._attention(f"{name}.1.EncDecAttention")
        cross = Sublayer(self._norm(f"{name}.1.layer_norm"), LinearWeights(q), LinearWeights(out))
        return Block(own, self._feed_forward(f"{name}.2"), cross, LinearWeights(stacked([k, v])))

    def _attention(self, name: str) -> list[TensorRef]:
        size = self.config["d_kv"]
        inner = size * self.config["num_heads"]
        q, k, v = (self.weights.matrix(f"{name}.{x}.weight", inner, self.width) for x in "qkv")
        # T5 does not scale its scores, and the kernels do.
        return [
            q * math.sqrt(size),
            k,
            v,
            self.weights.matrix(f"{name}.o.weight", self.width, inner),
        ]

    def _feed_forward(self, name: str) -> Sublayer:
        inner, dense = self.config["d_ff"], f"{name}.DenseReluDense"
        halves = ("wi_0", "wi_1") if self._is_gated else ("wi",)
        into = [self.weights.matrix(f"{dense}.{half}.weight", inner, self.width) for half in halves]
        out = self.weights.matrix(f"{dense}.wo.weight", self.width, inner)
        return Sublayer(
            self._norm(f"{name}.layer_norm"), LinearWeights(stacked(into)), LinearWeights(out)
        )

    def _norm(self, name: str) -> NormWeights:
        eps = self.config.get("layer_norm_epsilon", 1e-6)
        return NormWeights(self.weights.get(f"{name}.weight", self.width), None, eps)

    def _bias(self, side: str) -> Weight:
        count = self.config.get("relative_attention_num_buckets", 32)
        reach = self.config.get("relative_attention_max_distance", 128)
        name = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table = self.weights.get(name, count, self.config["num_heads"])
        if side == "decoder":
            buckets = _buckets(count, reach)
        else:
            before = _buckets(count // 2, reach)
            buckets = np.concatenate([before[::-1], before[1:] + count // 2])
        return np.ascontiguousarray(table[buckets].T)


def _buckets(count: int, reach: int) -> np.ndarray:
    """The buckets of distances 0 to `reach`. Half hold one distance each, and the rest grow."""
    exact = count // 2
    growth = np.log(np.arange(exact, reach + 1) / exact) / math.log(reach / exact)
    # A distance on a bucket's edge belongs to the farther one, whatever the rounding.
    far = exact + (growth * (count - exact) + 1e-9).astype(int)
    return np.concatenate([np.arange(exact), np.minimum(far, count - 1)])
