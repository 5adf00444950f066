"""Cuts a network into the matrix products that TensorRT runs, and builds each one's engine."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from encoderq_worker.backends.cuda.steps import Gemm, Step, split, type_of
from encoderq_worker.backends.cuda.tensorrt.library import LOGGER, aim, trt
from encoderq_worker.core.errors import StartupError
from encoderq_worker.models.network import Network


class Shape(NamedTuple):
    """All that an engine depends on. Weights are inputs, so every layer shares a few engines."""

    in_width: int
    out_width: int
    residual: bool
    bias: bool
    #: The names of the input's type and the output's.
    in_type: str
    out_type: str


def shape_of(step: Gemm) -> Shape:
    if step.factor != 1:
        raise NotImplementedError("no engine scales its product")
    x, out, half = step.inputs[0], step.outputs[0], step.weights[0].dtype
    parts = len(step.inputs) > 1, len(step.weights) > 1
    return Shape(x.width, out.width, *parts, half.name, type_of(out, half).name)


def split_for_tensorrt(network: Network, half: Any = np.float16) -> list[Step]:
    # TensorRT has a GELU, but the products that it fuses it into are slower than the two apart.
    steps = split(network, half, fused=())
    # An engine's output may not share memory with an input.
    return [replace(x, overwrites=None) if isinstance(x, Gemm) else x for x in steps]


# Part of the cache's key. Raise it with any change to what this module builds.
REVISION = 3


def build_plan(shape: Shape, tokens: int, target: str = "CURRENT") -> bytes:
    """Build an engine. `target` names a member of TensorRT for RTX's `ComputeCapability`."""
    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))

    def given(name: str, rows: int, width: int, dtype: str = shape.in_type) -> Any:
        return network.add_input(name, getattr(trt, dtype), (rows, width))

    def add(a: Any, b: Any) -> Any:
        return network.add_elementwise(a, b, trt.ElementWiseOperation.SUM).get_output(0)

    x, weight = given("x0", tokens, shape.in_width), given("w0", shape.out_width, shape.in_width)
    product = network.add_matrix_multiply(
        x, trt.MatrixOperation.NONE, weight, trt.MatrixOperation.TRANSPOSE
    )
    y = product.get_output(0)
    if shape.bias:
        y = add(y, given("w1", 1, shape.out_width))
    if shape.out_type != shape.in_type:
        y = network.add_cast(y, getattr(trt, shape.out_type)).get_output(0)
    if shape.residual:
        y = add(y, given("x1", tokens, shape.out_width, shape.out_type))
    y.name = "y0"
    network.mark_output(y)

    config = builder.create_builder_config()
    config.max_aux_streams = 0
    aim(config, target)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise StartupError("TensorRT could not build an engine; its reason is in the log above")
    return bytes(plan)
