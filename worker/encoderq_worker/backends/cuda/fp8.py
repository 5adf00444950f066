"""Rewrites 16-bit steps so that their GEMMs take FP8. Sums and the residual stay as they were.

An input whose size has a proven bound gets one fixed scale. Any other gets a scale for each token,
which is measured as it runs. Neither depends on the other texts of a batch.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from encoderq_kernels import reference
from encoderq_worker.backends.cuda.steps import Fp8, Gemm, Kernel, Step, Tensor, TokenScales
from encoderq_worker.core.process import USABLE_CORES
from encoderq_worker.models.network import Attention, GatedActivation, Norm, Value

# Rounding makes each factor of a product up to a sixteenth larger than its bound assumed.
_HEADROOM = 1.25
# Under a larger bound, values of ordinary size would be scaled down into FP8's coarse end.
_LARGEST_BOUND = 2048.0
_WIDTH_MULTIPLE = 16
# Each thread holds a few copies of one matrix in FP32.
_MOST_THREADS = 8


def narrow(steps: list[Step], bounds: dict[Value, float], scales_by_row: bool) -> list[Step]:
    """Rewrite steps to FP8. Without `scales_by_row`, a GEMM with no useful bound stays as it is."""

    def copy_of(x: Tensor) -> Fp8:
        bound = bounds.get(x, 0) if isinstance(x, Value) else 0
        is_bounded = 0 < bound <= _LARGEST_BOUND
        return Fp8(
            x.number, x.width, reference.LARGEST / (_HEADROOM * bound) if is_bounded else None
        )

    def fits(step: Gemm) -> bool:
        x, out = step.inputs[0], step.outputs[0]
        is_aligned = x.width % _WIDTH_MULTIPLE == out.width % _WIDTH_MULTIPLE == 0
        return is_aligned and (scales_by_row or copy_of(x).scale is not None)

    gemms = [step for step in steps if isinstance(step, Gemm) and fits(step)]
    copies = {step.inputs[0]: copy_of(step.inputs[0]) for step in gemms}
    with ThreadPoolExecutor(min(USABLE_CORES, _MOST_THREADS)) as threads:
        narrowed = threads.map(lambda step: _narrow(step, copies[step.inputs[0]]), gemms)
        swaps: dict[Step, Step] = dict(zip(gemms, narrowed, strict=True))
    steps = [swaps.get(step, step) for step in steps]

    read = {tensor for step in steps for tensor in step.inputs}
    made = {tensor for step in steps for tensor in step.outputs}
    result: list[Step] = [_copy(value, copies[value]) for value in copies if value not in made]
    for step in steps:
        out = step.outputs[0]
        result += _also_write(step, copies[out], out in read) if out in copies else [step]
    return result


def _narrow(step: Gemm, x: Fp8) -> Gemm:
    stored, *bias = step.weights
    weight, named = np.asarray(stored, np.float32), replace(step, name=f"fp8 {step.name}")
    if x.scale is None:
        rounded, scales = reference.quantise_rows(weight)
        inputs = (x, *step.inputs[1:], TokenScales(x.number))
        return replace(named, inputs=inputs, weights=(rounded, *bias, scales))
    # A little under the largest, so that rounding cannot pass it.
    scale = 0.999 * reference.LARGEST / (float(np.abs(weight).max()) or 1.0)
    return replace(
        named,
        inputs=(x, *step.inputs[1:]),
        weights=(reference.quantise(weight, scale), *bias),
        factor=step.factor / (scale * x.scale),
    )


def _also_write(step: Step, copy: Fp8, keep_half: bool) -> list[Step]:
    """Where it can, the step that makes a value writes the FP8 itself, which saves a pass."""
    match step, copy.scale:
        case Kernel(op=GatedActivation()), None if not keep_half:
            return [replace(step, name=f"{step.name} + quantise", outputs=_with_scales(copy))]
        case Kernel(op=Norm(), accumulates=False), float():
            return [replace(step, outputs=(*step.outputs, copy) if keep_half else (copy,))]
        case Kernel(op=Attention()), float() if not keep_half:
            return [replace(step, outputs=(copy,))]
        # cuBLASLt writes FP8 only from inputs with one scale, and through its own activation.
        case Gemm(inputs=(Fp8(),), activation="identity" | "gelu_tanh"), float(scale) if (
            not keep_half
        ):
            weights = (*step.weights, np.array([scale], np.float32))
            return [replace(step, outputs=(copy,), weights=weights)]
    return [step, _copy(step.outputs[0], copy)]


def _copy(value: Tensor, copy: Fp8) -> Kernel:
    name = "quantise by token" if copy.scale is None else "quantise"
    return Kernel(name=name, op=None, inputs=(value,), outputs=_with_scales(copy))


def _with_scales(copy: Fp8) -> tuple[Tensor, ...]:
    return (copy, TokenScales(copy.number)) if copy.scale is None else (copy,)
