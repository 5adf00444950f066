"""A network's ops, and a head's layers, as ONNX graphs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from encoderq_kernels import reference
from encoderq_worker.backends.cpu import onnx_attention, onnx_int8
from encoderq_worker.backends.cpu.onnx_session import MICROSOFT, GraphBuilder
from encoderq_worker.core.errors import ModelError
from encoderq_worker.models.heads import Dense, Layer, LayerNorm
from encoderq_worker.models.network import (
    Activate,
    Add,
    Attention,
    GatedActivation,
    Linear,
    Network,
    Norm,
    Op,
    RoPE,
)
from encoderq_worker.models.weights import Weight


class OnnxEncoder:
    """Runs a network's ops. Within the graph, an activation is `[1, tokens, width]`."""

    def __init__(
        self,
        network: Network,
        limits_keys: bool = False,
        int8: bool = False,
        shares_prefixes: bool = False,
    ) -> None:
        """Build the graph. With `limits_keys`, `run` is told how many tokens are attended to."""
        writer = _Writer(network, limits_keys, int8, shares_prefixes)
        values = {network.input: writer.graph.input("tokens")}
        for op in network.ops:
            values[op.out] = writer.add(op, [values[value] for value in op.inputs])
        self._reaches = writer.reaches
        self._needs = {each.name for each in writer.graph.inputs}
        self._session = writer.graph.open(values[network.output], rank=3)

    def run(
        self,
        tokens: reference.Floats,
        offsets: reference.Ints,
        attended: reference.Ints | None = None,
        prefixes: reference.Ints | None = None,
    ) -> NDArray[np.float32]:
        inputs: dict[str, Any] = {"tokens": tokens[None]}
        if prefixes is None:
            prefixes = np.zeros((len(offsets) - 1, 2), np.int32)
        shared = prefixes[:, 1]
        if "rows" in self._needs:
            inputs["rows"] = onnx_attention.rows_of_whole_texts(offsets, prefixes)
        if "lengths" in self._needs:
            inputs["lengths"] = np.diff(offsets).astype(np.int64)
        if "places" in self._needs:
            places = reference.places(offsets) + shared.repeat(np.diff(offsets))
            inputs["places"] = places.astype(np.int64)[:, None]
        for reach in self._reaches:
            inputs |= onnx_attention.block_inputs(offsets, reach, attended, shared)
        return np.asarray(self._session.run(None, inputs)[0][0])


class _Writer:
    def __init__(
        self, network: Network, limits_keys: bool, int8: bool, shares_prefixes: bool
    ) -> None:
        self.graph = GraphBuilder()
        self._linear = onnx_int8.linear if int8 else GraphBuilder.linear
        #: Those of the attention that runs in blocks.
        self.reaches: set[onnx_attention.Reach] = set()
        self._limits_keys, self._shares_prefixes = limits_keys, shares_prefixes
        positions = network.embeddings.positions
        self._longest = 0 if positions is None else len(positions)
        # Layers share these tables, so the graph holds each once. By the table's `id`.
        self._tables: dict[int, list[str]] = {}

    def add(self, op: Op, inputs: list[str]) -> str:
        graph = self.graph
        x = inputs[0] if len(inputs) == 1 else graph.node("Add", *inputs)
        match op:
            case Add():
                return x
            case Linear():
                return self._linear(graph, x, op.weight * op.scale, op.bias)
            case Norm():
                return graph.norm(x, op.gain, op.bias, op.eps)
            case Activate():
                return graph.activate(x, op.activation)
            case GatedActivation():
                gates, values = graph.several(2, "Split", x, axis=2, num_outputs=2)
                y = graph.node("Mul", graph.activate(gates, op.activation), values)
                scale = np.array([op.scale], np.float32)
                return y if op.scale == 1 else graph.node("Mul", y, graph.constant(scale))
            case RoPE():
                return self._rotate(x, op)
            case Attention():
                return self._attention(x, op)
        raise NotImplementedError("the CPU runs only whole networks")

    def _attention(self, qkv: str, op: Attention) -> str:
        is_plain = op.window is None and not op.causal and op.heads.keys == op.heads.queries
        if is_plain and not self._limits_keys:
            bias = None if op.bias is None else self._bias(op.bias)
            return onnx_attention.by_text(self.graph, qkv, op, bias)
        if op.bias is not None:
            raise ModelError("query expansion is not supported with relative position biases")
        self.reaches.add(onnx_attention.reach_of(op))
        if self._shares_prefixes:
            rows = self.graph.input("rows", TensorProto.INT64, rank=1)
            qkv = self.graph.node("Gather", qkv, rows, axis=1)
        return onnx_attention.in_blocks(self.graph, qkv, op)

    def _bias(self, bias: Weight) -> str:
        if id(bias) not in self._tables:
            self._tables[id(bias)] = [
                self.graph.constant(reference.spread_bias(bias, self._longest)[None])
            ]
        return self._tables[id(bias)][0]

    def _rotate(self, qkv: str, op: RoPE) -> str:
        """Add RoPE. Each token is a batch of its own, since ONNX Runtime limits their length."""
        graph, heads = self.graph, op.heads
        if id(op.cos_sin_cache) not in self._tables:
            self._tables[id(op.cos_sin_cache)] = [
                graph.constant(op.cos_sin_cache[:, part]) for part in (0, 1)
            ]
        shared = heads.keys * heads.size
        *turning, values = graph.several(
            3, "Split", qkv, graph.ints(heads.width, shared, shared), axis=2
        )
        turned = []
        for number, (part, width) in enumerate(zip(turning, (heads.width, shared), strict=True)):
            x = part
            if op.gains is not None:
                by_head = graph.node("Reshape", x, graph.ints(-1, heads.size))
                x = graph.norm(by_head, op.gains[number], None, op.eps)
            x = graph.node(
                "RotaryEmbedding",
                graph.node("Reshape", x, graph.ints(-1, 1, width)),
                graph.input("places", TensorProto.INT64, rank=2),
                *self._tables[id(op.cos_sin_cache)],
                domain=MICROSOFT,
            )
            turned.append(graph.node("Reshape", x, graph.ints(1, -1, width)))
        return graph.node("Concat", *turned, values, axis=2)


class OnnxLayers:
    def __init__(self, layers: list[Layer]) -> None:
        graph = GraphBuilder()
        x = graph.input("rows", rank=2)
        for layer in layers:
            if isinstance(layer, Dense):
                x = _dense(graph, x, layer)
            elif isinstance(layer, LayerNorm):
                x = graph.norm(x, layer.gain, layer.bias, layer.eps)
            else:
                x = graph.node("LpNormalization", x, p=2)
        self._session = graph.open(x, rank=2)

    def run(self, rows: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray(self._session.run(None, {"rows": rows})[0])


def _dense(graph: GraphBuilder, x: str, layer: Dense) -> str:
    y = graph.activate(graph.linear(x, layer.weight, layer.bias), layer.activation)
    return y if layer.shortcut is None else graph.node("Add", y, graph.linear(x, layer.shortcut))
