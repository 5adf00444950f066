"""A pass's arrays on the GPU, and the launch of each step that is a kernel of ours."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from encoderq_kernels import launch
from encoderq_worker.backends.cuda.loader import on_device
from encoderq_worker.backends.cuda.steps import (
    Fp8,
    Kernel,
    Step,
    Tensor,
    TokenScales,
    assign_buffers,
    type_of,
)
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
    out, *more = (values[tensor] for tensor in step.outputs)
    copy = next((tensor for tensor in step.outputs if isinstance(tensor, Fp8)), None)
    scale = (copy and copy.scale) or 1.0
    is_by_token = isinstance(step.outputs[-1], TokenScales)
    first, second, *_ = *weights, None, None
    match op := step.op:
        case None if is_by_token:
            launch.quantise_rows(x, out, more[0])
        case None:
            launch.quantise(x, out, scale)
        case Add():
            launch.add(x, others[0], out)
        case Activate():
            launch.activate(x, op.activation)
        case GatedActivation() if is_by_token:
            launch.quantise_rows(x, out, more[0], op.activation, op.scale)
        case GatedActivation():
            launch.gated_activation(x, out, op.activation, op.scale)
        case RoPE():
            launch.rotate(
                texts, x, op.heads, weights[-1], None if second is None else first, op.eps
            )
        case Attention():
            options = {**op.options, "prefixes": texts.prefixes is not None}
            launch.attention(tiles, x, out, op.heads, scale, bias=first, **options)
        case Norm():
            launch.norm(
                x,
                None if step.outputs[0] is copy else out,
                first,
                second,
                op.eps,
                residual=None if step.accumulates else next(iter(others), None),
                accumulate=step.accumulates,
                fp8_out=copy and values[copy],
                fp8_scale=scale,
            )
        case _:
            raise NotImplementedError(f"there is no kernel for {step.name}")
