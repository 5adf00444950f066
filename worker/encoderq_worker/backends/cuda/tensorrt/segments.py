"""The steps that TensorRT runs: each matrix product, with its bias and its residual."""

from dataclasses import replace
from typing import NamedTuple

from encoderq_worker.backends.cuda.steps import Gemm, Step, split
from encoderq_worker.models.network import Network


class Shape(NamedTuple):
    """All that an engine depends on. Weights are inputs, so every layer shares a few engines."""

    in_width: int
    out_width: int
    residual: bool


def shape_of(step: Gemm) -> Shape:
    return Shape(step.inputs[0].width, step.outputs[0].width, len(step.inputs) > 1)


def split_for_tensorrt(network: Network) -> list[Step]:
    # TensorRT has a GELU, but the products that it fuses it into are slower than the two apart.
    steps = split(network, fuse_gelu=False)
    # An engine's output may not share memory with an input.
    return [replace(x, overwrites=None) if isinstance(x, Gemm) else x for x in steps]
