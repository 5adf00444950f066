"""Runs a network's products through cuBLASLt."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import cupy
import numpy as np
from nvmath.bindings import cublasLt

from encoderq_kernels.reference import Activation
from encoderq_worker.backends.cuda import steps
from encoderq_worker.backends.cuda.cublaslt.bounds import bounds
from encoderq_worker.backends.cuda.cublaslt.fp8 import narrow
from encoderq_worker.backends.cuda.cublaslt.matmul import SCRATCH_BYTES, Matmul, Problem
from encoderq_worker.backends.cuda.slot import Buffers
from encoderq_worker.backends.cuda.steps import Fp8
from encoderq_worker.core.errors import StartupError
from encoderq_worker.models.network import Network, Value

# Each try costs time at the start, and a busy worker runs little but its largest bucket.
_TRIES = 2
_TRIES_WHEN_FULL = 8


class CublasLt:
    scratch_bytes = SCRATCH_BYTES

    def __init__(self, network: Network, max_tokens: int, precision: str, exact_gelu: bool) -> None:
        # Its GELU is the tanh form, which is within 0.0005 of the exact one.
        is_fused = precision == "fp8" or (precision == "fp16" and not exact_gelu)
        fused: list[Activation] = ["gelu"] if is_fused else []
        planned = steps.split(network, steps.HALF_TYPES[precision], fused)
        self.steps = narrow(planned, bounds(network)) if precision == "fp8" else planned
        self.steps = list(map(_with_bias_as_output, self.steps))
        # Graphs keep these addresses, so the arrays must last.
        self._out_scales = {
            step: cupy.asarray([step.outputs[0].scale], np.float32)
            for step in self.steps
            if isinstance(step, steps.Gemm) and isinstance(step.outputs[0], Fp8)
        }
        handle = cublasLt.create()
        weakref.finalize(self, cublasLt.destroy, handle).atexit = False

        @cache
        def matmul(problem: Problem) -> Matmul:
            is_full = problem.tokens == max_tokens
            return Matmul(handle, problem, _TRIES_WHEN_FULL if is_full else _TRIES)

        self._matmul = matmul

    def launch(self, step: steps.Gemm, buffers: Buffers, weights: Sequence[cupy.ndarray]) -> None:
        x, *residual = (buffers.values[tensor] for tensor in step.inputs)
        out = buffers.values[step.outputs[0]]
        weight, bias, *_ = *weights, None
        problem = Problem(
            tokens=buffers.tokens,
            in_width=x.shape[1],
            out_width=out.shape[1],
            in_type=x.dtype.name,
            out_type=out.dtype.name,
            bias=bias is not None,
            gelu=step.activation == "gelu",
        )
        try:
            self._matmul(problem).launch(
                x,
                weight,
                bias,
                out,
                buffers.scratch,
                factor=step.factor,
                residual=next(iter(residual), None),
                out_scale=self._out_scales.get(step),
            )
        except cublasLt.cuBLASLtError as error:
            raise StartupError(
                f"cuBLASLt cannot run {step.name} for {buffers.tokens} tokens ({error}); "
                "try --matmul tensorrt, with no --precision"
            ) from error

    def profile(
        self, step: steps.Gemm, buffers: Buffers, weights: Sequence[cupy.ndarray]
    ) -> dict[str, float]:
        self.launch(step, buffers, weights)
        return {}


def _with_bias_as_output(step: steps.Step) -> steps.Step:
    """cuBLASLt reads a bias in the type of the output."""
    out = step.outputs[0]
    if isinstance(step, steps.Gemm) and isinstance(out, Value) and out.is_fp32:
        weight, *bias = step.weights
        return replace(step, weights=(weight, *(each.astype(np.float32) for each in bias)))
    return step
