"""What comes after the encoder: a few layers on each text's pooled state, or on each token's."""

from dataclasses import dataclass

from encoderq_kernels.reference import Activation, SparsePooling
from encoderq_worker.models.weights import Matrix, Weight


@dataclass(frozen=True, eq=False)
class Dense:
    """`activation(x @ weight.T + bias)`, plus `x @ shortcut.T` if there is a shortcut."""

    weight: Matrix
    bias: Weight
    activation: Activation = "identity"
    shortcut: Weight | None = None

    @property
    def width(self) -> int:
        return len(self.bias)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    gain: Weight
    bias: Weight
    eps: float

    @property
    def width(self) -> int:
        return len(self.bias)


@dataclass(frozen=True, eq=False)
class Normalize:
    """Scales each row to unit length."""

    width: int


#: `width` is that of a layer's output.
Layer = Dense | LayerNorm | Normalize


@dataclass(frozen=True, eq=False)
class TokenHead:
    """Gives each token its logits. With `sparse`, a text's are then pooled into its terms."""

    layers: list[Layer]
    sparse: SparsePooling | None = None

    def ends_in(self, matrix: Matrix) -> bool:
        """Whether the last layer has this very matrix as its weight."""
        return isinstance(self.layers[-1], Dense) and self.layers[-1].weight is matrix
