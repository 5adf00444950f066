"""A matrix multiplication in 8-bit integers, with a scale for each token and for each output.

ONNX Runtime's own dynamic quantisation has one scale for a whole batch. That is coarser, and would
make a vector depend on its batch mates.
"""

from functools import cache

import numpy as np
from onnx import TensorProto

from encoderq_worker.backends.cpu.onnx_session import MICROSOFT, GraphBuilder
from encoderq_worker.models.weights import Matrix, Weight

_MOST = 127
# x86 multiplies unsigned inputs by signed weights.
_ZERO_POINT = 128
# Keeps a row of zeros from being divided by zero.
_LEAST_MAGNITUDE = 1e-20


@cache
def saturates() -> bool:
    """Whether signed weights give wrong sums here. x86 without VNNI adds pairs in 16 bits."""
    graph, size = GraphBuilder(), 64
    x = graph.input("x", TensorProto.UINT8, rank=2)
    product = graph.node("MatMulInteger", x, graph.constant(np.full((size, size), _MOST, np.int8)))
    session = graph.open(graph.node("Cast", product, to=TensorProto.FLOAT), rank=2)
    # A single row has a kernel of its own.
    sums = [session.run(None, {"x": np.full((rows, size), 255, np.uint8)})[0] for rows in (1, size)]
    return any((each != 255 * _MOST * size).any() for each in sums)


def linear(graph: GraphBuilder, x: str, weight: Matrix, bias: Weight | None) -> str:
    def number(value: float, kind: type = np.float32) -> str:
        return graph.constant(np.array(value, kind))

    matrix = np.asarray(weight)
    steps = np.maximum(abs(matrix).max(1), _LEAST_MAGNITUDE) / _MOST
    rounded = np.rint(matrix / steps[:, None]).T
    # Unsigned weights never saturate, but with VNNI they take twice as long.
    kind, weight_zero = (np.uint8, _ZERO_POINT) if saturates() else (np.int8, 0)

    highest, lowest = (graph.node(kind, x, graph.ints(-1)) for kind in ("ReduceMax", "ReduceMin"))
    magnitudes = graph.node("Max", highest, graph.node("Neg", lowest), number(_LEAST_MAGNITUDE))
    within_one = graph.node("Mul", x, graph.node("Reciprocal", magnitudes))
    step, zero = number(1 / _MOST), number(_ZERO_POINT, np.uint8)
    product = graph.node(
        "MatMulIntegerToFloat",
        graph.node("QuantizeLinear", within_one, step, zero),
        graph.constant((rounded + weight_zero).astype(kind)),
        step,
        graph.constant(steps.astype(np.float32)),
        zero,
        number(weight_zero, kind),
        domain=MICROSOFT,
    )
    return graph.add_bias(graph.node("Mul", product, magnitudes), bias)
