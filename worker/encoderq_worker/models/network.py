"""The few ops that every encoder is written against, and that every back end runs.

`encoderq_kernels.reference` defines what each computes.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from encoderq_kernels.reference import Activation, Heads
from encoderq_worker.core.errors import ModelError
from encoderq_worker.models.heads import Layer, TokenHead
from encoderq_worker.models.weights import Matrix, Weight


class Value(NamedTuple):
    """A `[tokens, width]` activation."""

    number: int
    width: int
    #: Whether it is FP32 on a GPU too. Only a residual stream is, which no product reads.
    is_fp32: bool = False


@dataclass(frozen=True, eq=False)
class Linear:
    """`scale * x @ weight.T + bias`. Only T5 has a scale, which keeps its values within FP16."""

    inputs: tuple[Value]
    out: Value
    weight: Matrix
    bias: Weight | None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Add:
    """The sum of two values. It may overwrite the second."""

    inputs: tuple[Value, Value]
    out: Value


@dataclass(frozen=True, eq=False)
class Norm:
    """The layer norm of its input, or of its two inputs' sum. With no bias, an RMSNorm."""

    inputs: tuple[Value, ...]
    out: Value
    gain: Weight
    bias: Weight | None
    eps: float


@dataclass(frozen=True, eq=False)
class Activate:
    """An activation function. It may overwrite its input, which no later op may read."""

    inputs: tuple[Value]
    out: Value
    activation: Activation


@dataclass(frozen=True, eq=False)
class GatedActivation:
    """The activation of a row's first half, times its second half and `scale`."""

    inputs: tuple[Value]
    out: Value
    activation: Activation
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class RoPE:
    """Rotary positions for queries and keys. It may overwrite its input."""

    inputs: tuple[Value]
    out: Value
    heads: Heads
    cos_sin_cache: Weight
    #: `[2, head size]`, if each head of the queries and the keys first goes through an RMSNorm.
    gains: Weight | None = None
    eps: float = 0.0


@dataclass(frozen=True, eq=False)
class Attention:
    """Self-attention within each text, over rows that hold queries, keys and values in turn.

    With a `bias`, it has no window and is not causal.
    """

    inputs: tuple[Value]
    out: Value
    heads: Heads
    scale: float | None = None
    causal: bool = False
    window: int | None = None
    bias: Weight | None = None

    @property
    def options(self) -> dict[str, Any]:
        """Its settings but the bias, as keyword arguments of the kernel and its reference."""
        return {"scale": self.scale, "causal": self.causal, "window": self.window}


@dataclass(frozen=True, eq=False)
class AllReduce:
    """The sum of its input over all ranks. Only `sharding` makes it. It may overwrite its input."""

    inputs: tuple[Value]
    out: Value


Op = Linear | Add | Norm | Activate | GatedActivation | RoPE | Attention | AllReduce


@dataclass(frozen=True, eq=False)
class Embeddings:
    """A token's row, plus its position's. Its fields are the arguments of `reference.embed`."""

    token_embeddings: Matrix
    positions: Weight | None = None
    gain: Weight | None = None
    bias: Weight | None = None
    eps: float = 0.0
    scale: float = 1.0
    padding_id: int | None = None
    second_segment: Weight | None = None


@dataclass
class Network:
    """Embeddings, then `ops` in order. The last op's output is the hidden state."""

    embeddings: Embeddings
    ops: list[Op] = field(default_factory=list)
    #: Whether the embeddings start a residual stream that is kept in FP32.
    has_fp32_residual: bool = False
    #: Applied to each text's pooled state. They end in its vector, or in a classifier's logits.
    text_layers: list[Layer] = field(default_factory=list)
    #: Runs only for a batch that wants it.
    token_head: TokenHead | None = None

    @property
    def input(self) -> Value:
        return Value(0, self.embeddings.token_embeddings.shape[1], self.has_fp32_residual)

    @property
    def output(self) -> Value:
        return self.ops[-1].out if self.ops else self.input

    @property
    def can_share_prefixes(self) -> bool:
        """Whether a token's state depends only on the tokens up to it, with RoPE for positions."""
        is_causal = all(op.causal for op in self.ops if isinstance(op, Attention))
        return is_causal and self.embeddings.positions is None

    def linear(
        self, x: Value, weight: Matrix, bias: Weight | None = None, scale: float = 1.0
    ) -> Value:
        return self._add(Linear((x,), self._value(len(weight)), weight, bias, scale))

    def add(self, x: Value, residual: Value) -> Value:
        return self._add(Add((x, residual), self._value(x.width, residual.is_fp32)))

    def norm(self, x: Value, gain: Weight, bias: Weight | None, eps: float) -> Value:
        return self._add(Norm((x,), self._value(x.width), gain, bias, eps))

    def add_norm(self, x: Value, residual: Value, gain: Weight, bias: Weight, eps: float) -> Value:
        return self._add(Norm((x, residual), self._value(x.width), gain, bias, eps))

    def activate(self, x: Value, activation: Activation) -> Value:
        return self._add(Activate((x,), self._value(x.width), activation))

    def gated_activation(self, x: Value, activation: Activation, scale: float = 1.0) -> Value:
        return self._add(GatedActivation((x,), self._value(x.width // 2), activation, scale))

    def rotate(
        self,
        qkv: Value,
        heads: Heads,
        cos_sin_cache: Weight,
        gains: Weight | None = None,
        eps: float = 0.0,
    ) -> Value:
        return self._add(RoPE((qkv,), self._value(qkv.width), heads, cos_sin_cache, gains, eps))

    def attention(self, qkv: Value, heads: Heads, **options: Any) -> Value:
        """Add attention. `options` are the fields of `Attention`."""
        return self._add(Attention((qkv,), self._value(heads.width), heads, **options))

    def in_memory(self) -> "Network":
        """A copy whose ops have read their matrices, in FP32."""
        ops: list[Op] = [
            replace(op, weight=np.asarray(op.weight)) if isinstance(op, Linear) else op
            for op in self.ops
        ]
        return replace(self, ops=ops)

    def _value(self, width: int, is_fp32: bool = False) -> Value:
        return Value(len(self.ops) + 1, width, is_fp32)

    def _add(self, op: Op) -> Value:
        self.ops.append(op)
        return op.out


def equal_heads(width: int, count: int) -> Heads:
    """Attention heads that share a width, with a key and a value for each query."""
    if count < 1 or width % count:
        raise ModelError(f"a width of {width} cannot be split among {count} attention heads")
    return Heads(count, count, width // count)
