"""Builds the TensorRT engine for one GEMM. Its activation is left to our kernel.

TensorRT has a GELU, but the GEMMs that it fuses it into are slower than the two apart.
"""

from typing import Any

from encoderq_worker.backends.cuda.gemm.base import GemmError, Problem
from encoderq_worker.backends.cuda.gemm.tensorrt.library import LOGGER, aim, trt

# Part of the cache's key. Raise it with any change to what this module builds.
REVISION = 4


def build_plan(problem: Problem, target: str = "CURRENT") -> bytes:
    """Build an engine. `target` names a member of TensorRT for RTX's `ComputeCapability`."""
    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))

    def given(name: str, rows: int, width: int, dtype: str) -> Any:
        return network.add_input(name, getattr(trt, dtype), (rows, width))

    def cast(x: Any, dtype: str) -> Any:
        return network.add_cast(x, getattr(trt, dtype)).get_output(0)

    def add(a: Any, b: Any) -> Any:
        return network.add_elementwise(a, b, trt.ElementWiseOperation.SUM).get_output(0)

    # Casts to FP32 and back are how TensorRT is told to accumulate in FP32. It folds them into a
    # 16-bit GEMM only if all three are there.
    x = cast(given("x", problem.tokens, problem.in_width, problem.in_type), "float32")
    weight = cast(given("weight", problem.out_width, problem.in_width, problem.in_type), "float32")
    product = network.add_matrix_multiply(
        x, trt.MatrixOperation.NONE, weight, trt.MatrixOperation.TRANSPOSE
    )
    y = cast(product.get_output(0), problem.in_type)
    if problem.out_type != problem.in_type:
        y = cast(y, problem.out_type)
    if problem.bias_type:
        y = add(y, given("bias", 1, problem.out_width, problem.bias_type))
    if problem.residual:
        y = add(y, given("residual", problem.tokens, problem.out_width, problem.out_type))
    y.name = "out"
    network.mark_output(y)

    config = builder.create_builder_config()
    config.max_aux_streams = 0
    aim(config, target)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise GemmError("TensorRT could not build an engine; its reason is in the log above")
    return bytes(plan)
