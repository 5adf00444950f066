"""What a pass on the GPU is made of, and which memory its values share. It needs no GPU."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from encoderq_kernels.reference import Activation
from encoderq_worker.models.network import (
    Activate,
    Add,
    AllReduce,
    Attention,
    GatedActivation,
    Linear,
    Network,
    Norm,
    Op,
    RoPE,
    Value,
)
from encoderq_worker.models.weights import Matrix, Weight

#: The types of activations and matrices.
HALF_TYPES: dict[str, np.dtype[Any]] = {
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}


class Fp8(NamedTuple):
    """The value of this number and width, times `scale`, in FP8."""

    number: int
    width: int
    #: None if each token has its own, in the `TokenScales` of the same number.
    scale: float | None


class TokenScales(NamedTuple):
    """For each token, the FP32 factor that restores its row of an `Fp8`."""

    number: int
    width: int = 1


Tensor = Value | Fp8 | TokenScales


def type_of(tensor: Tensor, half: np.dtype[Any]) -> np.dtype[Any]:
    if isinstance(tensor, Fp8):
        return np.dtype(np.uint8)
    return np.dtype(np.float32) if isinstance(tensor, TokenScales) or tensor.is_fp32 else half


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """One launch. The steps that do the same work in different layers have the same `name`."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    #: Each in the type that the GPU is to hold it in.
    weights: tuple[Matrix, ...] = ()
    #: Weights that many steps share. They follow `weights`, and the GPU holds each once, in FP16.
    tables: tuple[Weight, ...] = ()
    #: An input whose memory the first output takes, unless a later step reads it.
    overwrites: Tensor | None = None


S = TypeVar("S", bound=Step)


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel(Step):
    """An op of the network, run by a kernel of ours or NCCL's. With no op, an FP8 copy."""

    op: Op | None
    #: For a norm: whether its result is added to its second input, which its output then replaces.
    accumulates: bool = False


def kernel_of(op: Op) -> Kernel:
    step = partial(Kernel, op=op, inputs=op.inputs, outputs=(op.out,))
    match op:
        case Attention(window=window, bias=bias):
            name = "attention" if window is None else "attention in a window"
            return step(name=name, tables=() if bias is None else (bias,))
        case RoPE():
            gains, tables = _in(np.float16, op.gains), (op.cos_sin_cache,)
            return step(name="rotate", weights=gains, tables=tables, overwrites=op.inputs[0])
        case GatedActivation():
            return step(name=f"gated {op.activation}")
        case Activate():
            return step(name=op.activation, overwrites=op.inputs[0])
        case Norm():
            name = "norm" if len(op.inputs) == 1 else "residual + norm"
            weights = _in(np.float16, op.gain, op.bias)
            return step(name=name, weights=weights, overwrites=op.inputs[-1])
        case Add():
            return step(name="residual", overwrites=op.inputs[1])
        case AllReduce():
            return step(name="all-reduce", overwrites=op.inputs[0])
    raise NotImplementedError(f"there is no kernel for {type(op).__name__}")


def _in(dtype: Any, *weights: Matrix | None) -> tuple[Matrix, ...]:
    return tuple(weight.astype(dtype) for weight in weights if weight is not None)


def assign_buffers(first: Value, steps: Sequence[Step]) -> dict[Tensor, Tensor]:
    """Maps each tensor to the one whose memory it uses, so that all layers share a few arrays."""
    last_step = {tensor: step for step in steps for tensor in step.inputs}
    owners: dict[Tensor, Tensor] = {first: first}
    free: list[Tensor] = []
    for step in steps:
        ended = [tensor for tensor in dict.fromkeys(step.inputs) if last_step[tensor] is step]
        if step.overwrites in ended:
            ended.remove(step.overwrites)
            free.insert(0, owners[step.overwrites])
        for tensor in step.outputs:
            fitting = (x for x in free if _layout(x) == _layout(tensor))
            owners[tensor] = next(fitting, tensor)
            if owners[tensor] in free:
                free.remove(owners[tensor])
        unread = [tensor for tensor in step.outputs if tensor not in last_step]
        free += [owners[tensor] for tensor in ended + unread]
    return owners


def _layout(tensor: Tensor) -> tuple[int, np.dtype[Any]]:
    return tensor.width, type_of(tensor, HALF_TYPES["fp16"])


@dataclass(frozen=True, eq=False, kw_only=True)
class Gemm(Step):
    """`activation(factor * x @ weight.T + bias)`, or that with no activation plus a second input.

    Its inputs are x, the residual and the tokens' scales, and its weights are the matrix, the bias
    and `Operands.scales`. Of each three, only the first is always there.

    With `norm_eps`, a layer norm follows the residual. Its gain and bias are then the last weights,
    and a second output is an FP8 copy of the first.
    """

    activation: Activation = "identity"
    factor: float = 1.0
    norm_eps: float | None = None

    @property
    def residual(self) -> Value | None:
        return next((x for x in self.inputs[1:] if isinstance(x, Value)), None)

    @property
    def token_scales(self) -> TokenScales | None:
        return next((x for x in self.inputs if isinstance(x, TokenScales)), None)

    @property
    def has_scales(self) -> bool:
        return self.token_scales is not None or isinstance(self.outputs[0], Fp8)

    @property
    def bias(self) -> Matrix | None:
        others = 1 + self.has_scales + 2 * (self.norm_eps is not None)
        return self.weights[1] if len(self.weights) > others else None


def split(network: Network, half: Any = np.float16) -> list[Step]:
    """Cut a network into steps. A GEMM takes in the sum or the activation that follows it."""
    readers = Counter(value for op in network.ops for value in op.inputs)
    steps: list[Step] = []
    for op in network.ops:
        x, last = op.inputs[0], steps[-1] if steps else None
        # Whether the last step has one input, and only this op reads its result.
        is_open = last and last.outputs == (x,) and readers[x] == 1 == len(last.inputs)
        match op, last if is_open else None:
            case Linear(), _:
                name, weights = f"linear {x.width}x{op.out.width}", _in(half, op.weight, op.bias)
                ends: dict[str, Any] = {"inputs": op.inputs, "outputs": (op.out,)}
                steps.append(Gemm(name=name, weights=weights, factor=op.scale, **ends))
            case Activate(), Gemm(activation="identity") as gemm:
                name = f"{gemm.name} + {op.activation}"
                steps[-1] = replace(gemm, name=name, outputs=(op.out,), activation=op.activation)
            case Add(inputs=(_, residual)), Gemm(activation="identity") as gemm:
                steps[-1] = _with_residual(gemm, residual, op.out)
            case Add(inputs=(_, residual)), Kernel(op=Norm()) as norm:
                steps[-1] = replace(_with_residual(norm, residual, op.out), accumulates=True)
            case Norm(inputs=(_, residual)), Gemm(activation="identity") as gemm if (
                residual not in gemm.inputs
            ):
                steps[-1] = _with_residual(gemm, residual, x)
                steps.append(replace(kernel_of(op), name="norm", inputs=(x,), overwrites=x))
            case _:
                steps.append(kernel_of(op))
    return steps


def _with_residual(step: S, residual: Value, out: Value) -> S:
    """Fuse a residual into a step. A product is bound by arithmetic, and has time to read it."""
    name, inputs = f"{step.name} + residual", (*step.inputs, residual)
    return replace(step, name=name, inputs=inputs, outputs=(out,), overwrites=residual)
