"""Cuts a network into the matrix products that TensorRT runs, and builds each one's engine."""

from dataclasses import replace
from typing import Any, NamedTuple

from encoderq_worker.backends.cuda.steps import Gemm, Step, split
from encoderq_worker.backends.cuda.tensorrt.library import LOGGER, aim, trt
from encoderq_worker.core.errors import StartupError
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


# Part of the cache's key. Raise it with any change to what this module builds.
REVISION = 2


def build_plan(shape: Shape, tokens: int, target: str = "CURRENT") -> bytes:
    """Build an engine. `target` names a member of TensorRT for RTX's `ComputeCapability`."""
    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))

    def given(name: str, rows: int, width: int) -> Any:
        return network.add_input(name, trt.float16, (rows, width))

    def add(a: Any, b: Any) -> Any:
        return network.add_elementwise(a, b, trt.ElementWiseOperation.SUM).get_output(0)

    x, weight = given("x0", tokens, shape.in_width), given("w0", shape.out_width, shape.in_width)
    product = network.add_matrix_multiply(
        x, trt.MatrixOperation.NONE, weight, trt.MatrixOperation.TRANSPOSE
    )
    y = add(product.get_output(0), given("w1", 1, shape.out_width))
    if shape.residual:
        y = add(y, given("x1", tokens, shape.out_width))
    y.name = "y0"
    network.mark_output(y)

    config = builder.create_builder_config()
    config.max_aux_streams = 0
    aim(config, target)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise StartupError("TensorRT could not build an engine; its reason is in the log above")
    return bytes(plan)
