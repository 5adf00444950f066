"""Launches the steps that are kernels of ours."""

from collections.abc import Sequence

import cupy

from encoderq_kernels import launch
from encoderq_worker.backends.gpu.slot import Buffers
from encoderq_worker.backends.gpu.steps import Fp8, Kernel
from encoderq_worker.models.network import AddNorm, Attention, GatedGelu, Gelu, Norm, Rotate


def launch_kernel(step: Kernel, buffers: Buffers, weights: Sequence[cupy.ndarray]) -> None:
    x, *others = (buffers.values[tensor] for tensor in step.inputs)
    out, *copies = (buffers.values[tensor] for tensor in step.outputs)
    scale = next((tensor.scale for tensor in step.outputs if isinstance(tensor, Fp8)), 1.0)
    match step.op:
        case None:
            launch.quantise(x, out, scale)
        case Gelu():
            launch.gelu(x)
        case GatedGelu():
            launch.gated_gelu(x, out)
        case Rotate():
            launch.rotate(buffers.texts, x, *weights)
        case Attention(heads=heads, window=window):
            bias = next(iter(weights), None)
            launch.attention(buffers.tiles, x, out, heads, scale, window=window, bias=bias)
        case AddNorm(eps=eps) | Norm(eps=eps):
            gain, bias = weights
            residual, fp8_out = next(iter(others), None), next(iter(copies), None)
            launch.norm(
                x, out, gain, bias, eps, residual=residual, fp8_out=fp8_out, fp8_scale=scale
            )
        case _:
            raise NotImplementedError(f"there is no kernel for {step.name}")
