"""Rewrites FP16 steps so that their products take FP8. Sums and the residual stay as they were."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from encoderq_kernels import reference
from encoderq_worker.backends.cuda.steps import Fp8, Gemm, Kernel, Step, Tensor
from encoderq_worker.models.network import Attention, Norm, Value

# Rounding makes each factor of a product up to a sixteenth larger than its bound assumed.
_HEADROOM = 1.25
# Under a larger bound, values of ordinary size would be scaled down into FP8's coarse end.
_LARGEST_BOUND = 2048.0
_WIDTH_MULTIPLE = 16


def narrow(steps: list[Step], bounds: dict[Value, float]) -> list[Step]:
    """Rewrite steps to FP8. A product stays in FP16 if its input has no bound, or a loose one."""

    def fits(step: Step) -> bool:
        x, out = step.inputs[0], step.outputs[0]
        is_aligned = x.width % _WIDTH_MULTIPLE == out.width % _WIDTH_MULTIPLE == 0
        return is_aligned and isinstance(x, Value) and 0 < bounds.get(x, 0) <= _LARGEST_BOUND

    products = [step for step in steps if isinstance(step, Gemm) and fits(step)]
    copies: dict[Tensor, Fp8] = {
        value: Fp8(value.number, value.width, reference.LARGEST / (_HEADROOM * bound))
        for value, bound in bounds.items()
        if any(step.inputs[0] == value for step in products)
    }
    with ThreadPoolExecutor() as threads:
        narrowed = threads.map(lambda step: _narrow(step, copies[step.inputs[0]]), products)
        swaps: dict[Step, Step] = dict(zip(products, narrowed, strict=True))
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
    weight = np.asarray(stored, np.float32)
    # A little under the largest, so that rounding cannot pass it.
    scale = 0.999 * reference.LARGEST / (float(np.abs(weight).max()) or 1.0)
    return replace(
        step,
        name=f"fp8 {step.name}",
        inputs=(x, *step.inputs[1:]),
        weights=(reference.quantise(weight, scale), *bias),
        factor=1 / (scale * x.scale),
    )


def _also_write(step: Step, copy: Fp8, keep_fp16: bool) -> list[Step]:
    """Where it can, the step that makes a value writes the FP8 itself, which saves a pass."""
    match step:
        case Kernel(op=Norm()):
            return [replace(step, outputs=(*step.outputs, copy))]
        case Kernel(op=Attention()) | Gemm(inputs=(Fp8(),)) if not keep_fp16:
            return [replace(step, outputs=(copy,))]
    return [step, _copy(step.outputs[0], copy)]


def _copy(value: Tensor, copy: Fp8) -> Kernel:
    return Kernel(name="quantise", op=None, inputs=(value,), outputs=(copy,))
