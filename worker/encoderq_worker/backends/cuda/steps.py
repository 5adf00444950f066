"""What a pass on the GPU is made of, and which memory its values share. It needs no GPU."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from encoderq_worker.models.network import (
    Add,
    AddNorm,
    Attention,
    GatedGelu,
    Gelu,
    Linear,
    Network,
    Norm,
    Op,
    RoPE,
    Value,
)


class Fp8(NamedTuple):
    """The value of this number and width, times `scale`, in FP8. A plain `Value` is in FP16."""

    number: int
    width: int
    scale: float


Tensor = Value | Fp8


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """One launch. The steps that do the same work in different layers have the same `name`."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    #: FP32 arrays go to the GPU as FP16, and bytes as they are.
    weights: tuple[NDArray[Any], ...] = ()
    #: Weights that many steps share. They follow `weights`, and the GPU holds each once, for good.
    tables: tuple[NDArray[Any], ...] = ()
    #: An input whose memory the first output takes, unless a later step reads it.
    overwrites: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel(Step):
    """An op of the network, run by a kernel of ours. With no op, it makes an FP8 copy."""

    op: Op | None


def kernel_of(op: Op) -> Kernel:
    step = partial(Kernel, op=op, inputs=op.inputs, outputs=(op.out,))
    match op:
        case Attention(window=window, bias=bias):
            name = "attention" if window is None else "attention in a window"
            return step(name=name, tables=() if bias is None else (bias,))
        case RoPE():
            return step(name="rotate", tables=(op.cos_sin_cache,), overwrites=op.inputs[0])
        case GatedGelu():
            return step(name="gated gelu")
        case Norm():
            return step(name="norm", weights=(op.gain, op.bias), overwrites=op.inputs[0])
        case Gelu():
            return step(name="gelu", overwrites=op.inputs[0])
        case AddNorm():
            return step(name="residual + norm", weights=(op.gain, op.bias), overwrites=op.inputs[1])
    raise NotImplementedError(f"there is no kernel for {type(op).__name__}")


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
            fitting = (x for x in free if (type(x), x.width) == (type(tensor), tensor.width))
            owners[tensor] = next(fitting, tensor)
            if owners[tensor] in free:
                free.remove(owners[tensor])
        unread = [tensor for tensor in step.outputs if tensor not in last_step]
        free += [owners[tensor] for tensor in ended + unread]
    return owners


@dataclass(frozen=True, eq=False, kw_only=True)
class Gemm(Step):
    """`factor * x @ weight.T + bias`, plus the second input if there is one, then perhaps GELU."""

    #: cuBLASLt's GELU is the tanh form, which is within 0.0005 of the exact one.
    gelu: bool = False
    factor: float = 1.0


def split(network: Network, fuse_gelu: bool = True) -> list[Step]:
    readers = Counter(value for op in network.ops for value in op.inputs)
    steps: list[Step] = []

    def open_product(value: Value) -> Gemm | None:
        """The last step, if it is a bare product whose result only one op reads."""
        last = steps[-1] if steps else None
        if not isinstance(last, Gemm) or last.gelu or len(last.inputs) > 1:
            return None
        return last if last.outputs == (value,) and readers[value] == 1 else None

    for op in network.ops:
        product = open_product(op.inputs[0])
        match op:
            case Linear():
                name = f"linear {op.inputs[0].width}x{op.out.width}"
                weights = (op.weight, op.bias)
                steps.append(Gemm(name=name, inputs=op.inputs, outputs=(op.out,), weights=weights))
            case Gelu() if product and fuse_gelu:
                name = f"{product.name} + gelu"
                steps[-1] = replace(product, name=name, outputs=(op.out,), gelu=True)
            case Add(inputs=(_, residual)) if product and residual not in product.inputs:
                steps[-1] = replace(_with_residual(product, residual), outputs=(op.out,))
            case AddNorm(inputs=(summed, residual)) if product and residual not in product.inputs:
                steps[-1] = _with_residual(product, residual)
                steps.append(
                    replace(kernel_of(op), name="norm", inputs=(summed,), overwrites=summed)
                )
            case _:
                steps.append(kernel_of(op))
    return steps


def _with_residual(product: Gemm, residual: Value) -> Gemm:
    """Fuse a residual into its product, which is bound by arithmetic and has time to read it."""
    name, inputs = f"{product.name} + residual", (*product.inputs, residual)
    return replace(product, name=name, inputs=inputs, overwrites=residual)
