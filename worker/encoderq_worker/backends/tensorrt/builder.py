"""Builds the FP16 engine of one segment for one token bucket.

Shapes are static, because with dynamic ones TensorRT picks slower kernels. The engine's tensors are
`x0...` (activations in), `w0...` (weights in, two a layer) and `y0...` (activations out).
"""

from typing import Any

from encoderq_worker.backends.tensorrt.library import LOGGER, aim, trt
from encoderq_worker.backends.tensorrt.segments import Layer, Shape
from encoderq_worker.errors import StartupError

# Part of the cache's key. Raise it with any change to what this module builds.
REVISION = 1


def build_plan(shape: Shape, tokens: int, target: str = "CURRENT") -> bytes:
    """`target` names a member of TensorRT for RTX's `ComputeCapability`."""
    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    tensors = [
        network.add_input(f"x{number}", trt.float16, (tokens, width))
        for number, width in enumerate(shape.input_widths)
    ]
    for number, layer in enumerate(shape.layers):
        tensors.append(_add_layer(network, layer, [tensors[i] for i in layer.inputs], 2 * number))
    for number, place in enumerate(shape.outputs):
        tensors[place].name = f"y{number}"
        network.mark_output(tensors[place])

    config = builder.create_builder_config()
    config.max_aux_streams = 0
    aim(config, target)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise StartupError("TensorRT could not build an engine; its reason is in the log above")
    return bytes(plan)


def _add_layer(network: Any, layer: Layer, inputs: list[Any], first_weight: int) -> Any:
    def add(a: Any, b: Any) -> Any:
        return network.add_elementwise(a, b, trt.ElementWiseOperation.SUM).get_output(0)

    is_linear = layer.kind == "linear"
    dimensions = (layer.width, inputs[0].shape[1]) if is_linear else (1, layer.width)
    weight = network.add_input(f"w{first_weight}", trt.float16, dimensions)
    bias = network.add_input(f"w{first_weight + 1}", trt.float16, (1, layer.width))
    if is_linear:
        product = network.add_matrix_multiply(
            inputs[0], trt.MatrixOperation.NONE, weight, trt.MatrixOperation.TRANSPOSE
        )
        return add(product.get_output(0), bias)
    norm = network.add_normalization_v2(add(*inputs), weight, bias, 1 << 1)
    norm.epsilon = layer.eps
    return norm.get_output(0)
