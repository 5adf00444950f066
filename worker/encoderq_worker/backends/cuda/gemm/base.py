"""What a library is told about a GEMM, and what it offers in return. It needs no GPU."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from encoderq_kernels.gemm_sources import LayerNorm
from encoderq_kernels.reference import Activation
from encoderq_worker.backends.cuda.steps import Fp8, Gemm, Tensor, type_of
from encoderq_worker.core.errors import StartupError

#: A CuPy array.
Array = Any
#: The name of FP8's type.
FP8 = "uint8"


class GemmError(StartupError):
    """A library cannot build or run a GEMM. Another one may."""


class Problem(NamedTuple):
    """All that the choice of a kernel depends on. Weights are inputs, so layers share these."""

    tokens: int
    in_width: int
    out_width: int
    #: NumPy's names for the types, or `FP8`.
    in_type: str
    out_type: str
    bias_type: str | None
    residual: bool
    activation: Activation
    #: Whether each token, and each row of the weight, has a scale of its own.
    is_scaled_by_row: bool
    #: Whether a layer norm follows the residual.
    has_norm: bool = False

    @classmethod
    def of(cls, step: Gemm, half: np.dtype[Any], tokens: int) -> Self:
        x, out = step.inputs[0], step.outputs[0]
        return cls(
            tokens=tokens,
            in_width=x.width,
            out_width=out.width,
            in_type=type_of(x, half).name,
            out_type=type_of(out, half).name,
            bias_type=None if step.bias is None else step.bias.dtype.name,
            residual=step.residual is not None,
            activation=step.activation,
            is_scaled_by_row=step.token_scales is not None,
            has_norm=step.norm_eps is not None,
        )


class Operands(NamedTuple):
    """The arrays of one launch. `out` may be the residual, unless TensorRT is to run it."""

    x: Array
    weight: Array
    bias: Array | None
    residual: Array | None
    out: Array
    factor: float
    token_scales: Array | None
    #: If the result is FP8, its scale. With `token_scales`, those of the weight's rows.
    scales: Array | None
    scratch: Array
    #: Slots run at once, so they must not share an execution context.
    slot: int
    norm: LayerNorm | None = None

    @classmethod
    def of(
        cls,
        step: Gemm,
        values: Mapping[Tensor, Array],
        weights: Sequence[Array],
        scratch: Array,
        slot: int,
    ) -> Self:
        return cls(
            x=values[step.inputs[0]],
            weight=weights[0],
            bias=None if step.bias is None else weights[1],
            residual=step.residual and values[step.residual],
            out=values[step.outputs[0]],
            factor=step.factor,
            token_scales=step.token_scales and values[step.token_scales],
            scales=weights[-1] if step.has_scales else None,
            scratch=scratch,
            slot=slot,
            norm=_norm_of(step, values, weights),
        )


def _norm_of(
    step: Gemm, values: Mapping[Tensor, Array], weights: Sequence[Array]
) -> LayerNorm | None:
    if step.norm_eps is None:
        return None
    norm = LayerNorm(weights[-2], weights[-1], step.norm_eps)
    if isinstance(copy := step.outputs[-1], Fp8) and copy.scale:
        return norm._replace(fp8_out=values[copy], fp8_scale=copy.scale)
    return norm


class Candidate(Protocol):
    """One way to run a problem, its activation or norm included."""

    def launch(self, operands: Operands) -> None:
        """Enqueue on the current stream, or raise `GemmError`."""

    def profile(self, operands: Operands) -> dict[str, float]:
        """The microseconds of its parts, if the library can tell."""


class Library(Protocol):
    name: str
    #: Changes whenever `candidates` may give other kernels, or the same ones in another order.
    version: str
    #: Whether it has a kernel for every 16-bit problem, and so can serve alone.
    is_complete: bool

    def prepare(self, problems: Collection[Problem]) -> int:
        """Build what these need, or raise `GemmError`. Gives the bytes of scratch memory."""

    def candidates(self, problem: Problem, operands: Operands) -> Sequence[Candidate]:
        """Call it once after `prepare`. It must not be called during a capture."""
