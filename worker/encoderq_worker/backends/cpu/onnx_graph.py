"""A network's ops, and a head's layers, as ONNX graphs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from encoderq_kernels import reference
from encoderq_worker.backends.cpu import onnx_attention
from encoderq_worker.backends.cpu.onnx_session import MICROSOFT, GraphBuilder
from encoderq_worker.models.heads import Dense, Layer, LayerNorm
from encoderq_worker.models.network import (
    Add,
    AddNorm,
    Attention,
    GatedGelu,
    Gelu,
    Linear,
    Network,
    Norm,
    Op,
    RoPE,
)
from encoderq_worker.models.weights import Weight


class OnnxEncoder:
    """Runs a network's ops. Within the graph, an activation is `[1, tokens, width]`."""

    def __init__(self, network: Network) -> None:
        writer = _Writer(network)
        values = {network.input: writer.graph.input("tokens")}
        for op in network.ops:
            values[op.out] = writer.add(op, [values[value] for value in op.inputs])
        self._windows = {op.window for op in network.ops if isinstance(op, Attention)}
        self._needs = {each.name for each in writer.graph.inputs}
        self._session = writer.graph.open(values[network.output], rank=3)

    def run(self, tokens: reference.Floats, offsets: reference.Ints) -> NDArray[np.float32]:
        inputs: dict[str, Any] = {"tokens": tokens[None]}
        if "lengths" in self._needs:
            inputs["lengths"] = np.diff(offsets).astype(np.int64)
        if "places" in self._needs:
            inputs["places"] = reference.places(offsets).astype(np.int64)[:, None]
        for window in self._windows:
            if window is not None:
                inputs |= onnx_attention.window_inputs(offsets, window)
        return np.asarray(self._session.run(None, inputs)[0][0])


class _Writer:
    def __init__(self, network: Network) -> None:
        self.graph = GraphBuilder()
        positions = network.embeddings.positions
        self._longest = 0 if positions is None else len(positions)
        # Layers share these tables, so the graph holds each once. By the table's `id`.
        self._tables: dict[int, list[str]] = {}

    def add(self, op: Op, inputs: list[str]) -> str:
        graph, x = self.graph, inputs[0]
        match op:
            case Linear():
                return graph.linear(x, op.weight, op.bias)
            case AddNorm():
                return graph.layer_norm(graph.node("Add", *inputs), op.gain, op.bias, op.eps)
            case Add():
                return graph.node("Add", *inputs)
            case Norm():
                return graph.layer_norm(x, op.gain, op.bias, op.eps)
            case Gelu():
                return graph.node("Gelu", x, domain=MICROSOFT)
            case GatedGelu():
                values, gates = graph.several(2, "Split", x, axis=2, num_outputs=2)
                return graph.node("Mul", graph.node("Gelu", values, domain=MICROSOFT), gates)
            case RoPE():
                return self._rotate(x, op)
            case Attention():
                if op.window is not None:
                    return onnx_attention.in_windows(graph, x, op.heads, op.window)
                bias = None if op.bias is None else self._bias(op.bias)
                return onnx_attention.by_text(graph, x, op.heads, bias)

    def _bias(self, bias: Weight) -> str:
        if id(bias) not in self._tables:
            self._tables[id(bias)] = [
                self.graph.constant(reference.spread_bias(bias, self._longest)[None])
            ]
        return self._tables[id(bias)][0]

    def _rotate(self, qkv: str, op: RoPE) -> str:
        """Add RoPE. Each token is a batch of its own, since ONNX Runtime limits their length."""
        graph, third = self.graph, op.out.width // 3
        if id(op.cos_sin_cache) not in self._tables:
            self._tables[id(op.cos_sin_cache)] = [
                graph.constant(op.cos_sin_cache[:, part]) for part in (0, 1)
            ]
        turning, values = graph.several(2, "Split", qkv, graph.ints(2 * third, third), axis=2)
        turned = graph.node(
            "RotaryEmbedding",
            graph.node("Reshape", turning, graph.ints(-1, 1, 2 * third)),
            graph.input("places", TensorProto.INT64, rank=2),
            *self._tables[id(op.cos_sin_cache)],
            domain=MICROSOFT,
        )
        turned = graph.node("Reshape", turned, graph.ints(1, -1, 2 * third))
        return graph.node("Concat", turned, values, axis=2)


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
