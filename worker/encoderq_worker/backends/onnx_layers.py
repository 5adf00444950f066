"""A head's layers in ONNX Runtime."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.backends.onnx_session import GraphBuilder
from encoderq_worker.models.heads import Dense, Layer, LayerNorm

_ACTIVATIONS = {"tanh": "Tanh", "relu": "Relu", "gelu": "Gelu", "sigmoid": "Sigmoid"}


class OnnxLayers:
    def __init__(self, layers: list[Layer]) -> None:
        graph = GraphBuilder()
        x = graph.input("rows", rank=2)
        for layer in layers:
            if isinstance(layer, Dense):
                x = _dense(graph, x, layer)
            elif isinstance(layer, LayerNorm):
                x = graph.layer_norm(x, layer.gain, layer.bias, layer.eps)
            else:
                x = graph.node("LpNormalization", x, p=2)
        self._session = graph.open(x, rank=2)

    def run(self, rows: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray(self._session.run(None, {"rows": rows})[0])


def _dense(graph: GraphBuilder, x: str, layer: Dense) -> str:
    y = graph.linear(x, layer.weight, layer.bias)
    if layer.activation == "silu":
        y = graph.node("Mul", y, graph.node("Sigmoid", y))
    elif layer.activation != "identity":
        y = graph.node(_ACTIVATIONS[layer.activation], y)
    return y if layer.shortcut is None else graph.node("Add", y, graph.linear(x, layer.shortcut))
