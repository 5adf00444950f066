"""A pass's arrays on the GPU, and the launch of each step that is a kernel of ours."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from encoderq_kernels import launch
from encoderq_worker.backends.cuda.loader import on_device
from encoderq_worker.backends.cuda.steps import Fp8, Kernel, Step, Tensor, assign_buffers, type_of
from encoderq_worker.models.network import (
    Activate,
    Add,
    Attention,
    GatedActivation,
    Network,
    Norm,
    RoPE,
)

Values = dict[Tensor, cupy.ndarray]


def allocate_values(
    network: Network, steps: Sequence[Step], half: np.dtype[Any], tokens: int
) -> Values:
    """An array for each tensor. Those that are not needed at the same time share their memory."""
    owners = assign_buffers(network.input, steps)
    arrays = {
        owner: cupy.zeros((tokens, owner.width), on_device(type_of(owner, half)))
        for owner in set(owners.values())
    }
    values = {tensor: arrays[owner] for tensor, owner in owners.items()}
    # It comes from a norm, so FP16 has the range for it, and is what the heads read.
    values[network.output] = values[network.output].view(np.float16)
    return values


def launch_kernel(
    step: Kernel,
    values: Values,
    weights: Sequence[cupy.ndarray],
    texts: launch.Texts,
    tiles: cupy.ndarray,
) -> None:
    x, *others = (values[tensor] for tensor in step.inputs)
    out, *copies = (values[tensor] for tensor in step.outputs)
    scale = next((tensor.scale for tensor in step.outputs if isinstance(tensor, Fp8)), 1.0)
    first, second, *_ = *weights, None, None
    match op := step.op:
        case None:
            launch.quantise(x, out, scale)
        case Add():
            launch.add(x, others[0], out)
        case Activate():
            launch.activate(x, op.activation)
        case GatedActivation():
            launch.gated_activation(x, out, op.activation, op.scale)
        case RoPE():
            launch.rotate(
                texts, x, op.heads, weights[-1], None if second is None else first, op.eps
            )
        case Attention():
            launch.attention(tiles, x, out, op.heads, scale, bias=first, **op.options)
        case Norm():
            launch.norm(
                x,
                out,
                first,
                second,
                op.eps,
                residual=None if step.accumulates else next(iter(others), None),
                accumulate=step.accumulates,
                fp8_out=next(iter(copies), None),
                fp8_scale=scale,
            )
        case _:
            raise NotImplementedError(f"there is no kernel for {step.name}")
