"""The few ops that an architecture is written against, and that every back end runs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from encoderq_worker.core.errors import ModelError
from encoderq_worker.models.heads import Layer, TokenHead
from encoderq_worker.models.weights import Weight as Weight  # noqa: PLC0414 (exported)


class Value(NamedTuple):
    """A `[tokens, width]` activation."""

    number: int
    width: int


@dataclass(frozen=True, eq=False)
class Linear:
    """`x @ weight.T + bias`."""

    inputs: tuple[Value]
    out: Value
    weight: Weight
    bias: Weight


@dataclass(frozen=True, eq=False)
class AddNorm:
    """The layer norm of the two inputs' sum."""

    inputs: tuple[Value, Value]
    out: Value
    gain: Weight
    bias: Weight
    eps: float


@dataclass(frozen=True, eq=False)
class Add:
    inputs: tuple[Value, Value]
    out: Value


@dataclass(frozen=True, eq=False)
class Norm:
    """A layer norm."""

    inputs: tuple[Value]
    out: Value
    gain: Weight
    bias: Weight
    eps: float


@dataclass(frozen=True, eq=False)
class Gelu:
    """The GELU activation. It may overwrite its input, which no later op may read."""

    inputs: tuple[Value]
    out: Value


@dataclass(frozen=True, eq=False)
class GatedGelu:
    """The GELU of a row's first half, times its second half."""

    inputs: tuple[Value]
    out: Value


@dataclass(frozen=True, eq=False)
class RoPE:
    """Rotary positions for queries and keys, as `reference.rotate`. May overwrite its input."""

    inputs: tuple[Value]
    out: Value
    cos_sin_cache: Weight


@dataclass(frozen=True, eq=False)
class Attention:
    """Self-attention within each text, over rows that hold queries, keys and values in turn.

    `reference.attention` defines `window` and `bias`. An op has at most one of them.
    """

    inputs: tuple[Value]
    out: Value
    heads: int
    window: int | None = None
    bias: Weight | None = None


Op = Linear | AddNorm | Add | Norm | Gelu | GatedGelu | RoPE | Attention


@dataclass(frozen=True, eq=False)
class Embeddings:
    """The layer norm of a word's row plus its position's."""

    token_embeddings: Weight
    positions: Weight | None
    gain: Weight
    bias: Weight
    eps: float


@dataclass
class Network:
    """Embeddings, then `ops` in order. The last op's output is the hidden state."""

    embeddings: Embeddings
    ops: list[Op] = field(default_factory=list)
    padding_id: int | None = None
    second_segment: Weight | None = None
    #: Applied to each text's pooled state. They end in its vector, or in a classifier's logits.
    text_layers: list[Layer] = field(default_factory=list)
    #: Runs only for a batch that wants it.
    token_head: TokenHead | None = None

    @property
    def embedding_arguments(self) -> dict[str, Any]:
        """The embeddings, as the keyword arguments of `reference.embed`."""
        more = {"padding_id": self.padding_id, "second_segment": self.second_segment}
        return vars(self.embeddings) | more

    @property
    def input(self) -> Value:
        return Value(0, self.embeddings.token_embeddings.shape[1])

    @property
    def output(self) -> Value:
        return self.ops[-1].out if self.ops else self.input

    def linear(self, x: Value, weight: Weight, bias: Weight) -> Value:
        return self._add(Linear((x,), self._value(len(weight)), weight, bias))

    def add_norm(self, x: Value, residual: Value, gain: Weight, bias: Weight, eps: float) -> Value:
        return self._add(AddNorm((x, residual), self._value(x.width), gain, bias, eps))

    def add(self, x: Value, residual: Value) -> Value:
        return self._add(Add((x, residual), self._value(x.width)))

    def norm(self, x: Value, gain: Weight, bias: Weight, eps: float) -> Value:
        return self._add(Norm((x,), self._value(x.width), gain, bias, eps))

    def gelu(self, x: Value) -> Value:
        return self._add(Gelu((x,), self._value(x.width)))

    def gated_gelu(self, x: Value) -> Value:
        return self._add(GatedGelu((x,), self._value(x.width // 2)))

    def rotate(self, qkv: Value, cos_sin_cache: Weight) -> Value:
        return self._add(RoPE((qkv,), self._value(qkv.width), cos_sin_cache))

    def attention(
        self, qkv: Value, heads: int, window: int | None = None, bias: Weight | None = None
    ) -> Value:
        width = qkv.width // 3
        if heads < 1 or width % heads:
            raise ModelError(f"a width of {width} cannot be split among {heads} attention heads")
        return self._add(Attention((qkv,), self._value(width), heads, window, bias))

    def _value(self, width: int) -> Value:
        return Value(len(self.ops) + 1, width)

    def _add(self, op: Op) -> Value:
        self.ops.append(op)
        return op.out
