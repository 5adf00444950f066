"""Turns a network into a GPU's steps, for one precision and library. It needs no GPU."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from encoderq_worker.backends.cuda import fp8
from encoderq_worker.backends.cuda.bounds import bounds
from encoderq_worker.backends.cuda.steps import HALF_TYPES, Gemm, Kernel, Step, split, type_of
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.models.network import Network, Norm, Value
from encoderq_worker.models.spec import ModelSpec


def half_type(spec: ModelSpec, precision: str) -> np.dtype[Any]:
    """The 16-bit type of a pass. With FP8, it is the one that is safe for the model."""
    return HALF_TYPES[spec.architecture.precision if precision == "fp8" else precision]


def plan_steps(
    spec: ModelSpec, network: Network, config: WorkerConfig, scales_by_row: bool
) -> list[Step]:
    """`scales_by_row` says whether the GPU's FP8 GEMMs can take a scale for each token."""
    half = half_type(spec, config.precision)
    steps = split(network, half)
    # The tanh form, which cuBLASLt can fuse, moves vectors a little and a logit by up to 0.02.
    gives_logits = spec.scores_texts or "tag" in spec.tasks
    is_asked = config.matmul == "cublaslt" and config.precision == "fp16" and not gives_logits
    if is_asked or config.precision == "fp8":
        steps = list(map(_with_tanh_gelu, steps))
    if config.precision == "fp8":
        steps = fp8.narrow(steps, bounds(network), scales_by_row)
    elif config.matmul != "cublaslt":
        # A TensorRT engine's output may not share memory with an input.
        steps = [replace(x, overwrites=None) if isinstance(x, Gemm) else x for x in steps]
    return _with_norms_in_gemms([_with_bias_type(step, half) for step in steps])


def _with_norms_in_gemms(steps: list[Step]) -> list[Step]:
    """Join a layer norm to the GEMM before it, if it alone reads that GEMM's 16-bit sum."""
    readers = Counter(tensor for step in steps for tensor in step.inputs)
    joined: list[Step] = []
    for step in steps:
        match joined[-1:], step:
            case [
                [Gemm(residual=Value(is_fp32=False), token_scales=None, outputs=[total]) as gemm],
                Kernel(op=Norm(eps=eps), weights=[_, _], outputs=[Value(is_fp32=False), *_]),
            ] if step.inputs == (total,) and readers[total] == 1:
                name, weights = f"{gemm.name} + norm", (*gemm.weights, *step.weights)
                joined[-1] = replace(
                    gemm, name=name, weights=weights, outputs=step.outputs, norm_eps=eps
                )
            case _:
                joined.append(step)
    return joined


def _with_tanh_gelu(step: Step) -> Step:
    if isinstance(step, Gemm) and step.activation == "gelu":
        return replace(step, name=f"{step.name}_tanh", activation="gelu_tanh")
    return step


def _with_bias_type(step: Step, half: np.dtype[Any]) -> Step:
    """For an FP32 result, cuBLASLt wants the bias in FP32, or from an FP8 GEMM in BF16."""
    if not isinstance(step, Gemm) or step.bias is None:
        return step
    if type_of(step.outputs[0], half) != np.float32:
        return step
    weight, bias, *scales = step.weights
    dtype = HALF_TYPES["bf16"] if weight.dtype == np.uint8 else np.dtype(np.float32)
    return replace(step, weights=(weight, bias.astype(dtype), *scales))
