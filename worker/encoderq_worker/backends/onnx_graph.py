"""Writes a network's ops as one ONNX graph, from embedded tokens to hidden states."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from encoderq_worker.models.network import AddNorm, Attention, Gelu, Linear, Network, Op, Value

_MICROSOFT = "com.microsoft"


def _name(value: Value) -> str:
    return f"v{value.number}"


def _floats(name: str) -> Any:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None, None])


class OnnxGraph:
    """Takes `tokens` `[1, tokens, width]` and `lengths`, and gives the last hidden state.

    The weights stay outside the model, in `weights`: a protobuf cannot pass 2 GB.
    """

    def __init__(self, network: Network) -> None:
        self.weights: dict[str, NDArray[np.float32]] = {}
        self._initializers: list[TensorProto] = []
        self._nodes = [helper.make_node("Identity", ["tokens"], [_name(network.input)])]
        for op in network.ops:
            self._add(op)
        lengths = helper.make_tensor_value_info("lengths", TensorProto.INT64, [None])
        graph = helper.make_graph(
            self._nodes,
            "encoder",
            [_floats("tokens"), lengths],
            [_floats(_name(network.output))],
            self._initializers,
        )
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(_MICROSOFT, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        self.serialized: bytes = model.SerializeToString()

    def _add(self, op: Op) -> None:
        inputs, out = [_name(value) for value in op.inputs], _name(op.out)
        match op:
            case Linear():
                self._node("MatMul", [*inputs, self._weight(op.weight.T)], f"{out}.product")
                self._node("Add", [f"{out}.product", self._weight(op.bias)], out)
            case AddNorm():
                self._node("Add", inputs, f"{out}.sum")
                affine = [self._weight(op.gain), self._weight(op.bias)]
                self._node("LayerNormalization", [f"{out}.sum", *affine], out, epsilon=op.eps)
            case Gelu():
                self._node("Gelu", inputs, out, domain=_MICROSOFT)
            case Attention():
                self._attention(inputs[0], out, op.heads)

    def _attention(self, qkv: str, out: str, heads: int) -> None:
        """ONNX Runtime's fused attention, on one text at a time, so that nothing is padded."""
        parts = [f"{out}.{part}" for part in "qkv"]
        text, attended = f"{out}.text", f"{out}.attended"
        one_text = [
            helper.make_node("Split", [text], parts, axis=2, num_outputs=3),
            helper.make_node(
                "MultiHeadAttention", parts, [attended], domain=_MICROSOFT, num_heads=heads
            ),
        ]
        body = helper.make_graph(one_text, out, [_floats(text)], [_floats(attended)])
        self._node("SplitToSequence", [qkv, "lengths"], f"{out}.texts", axis=1)
        self._node("SequenceMap", [f"{out}.texts"], f"{out}.results", body=body)
        self._node("ConcatFromSequence", [f"{out}.results"], out, axis=1)

    def _node(self, kind: str, inputs: list[str], out: str, **attributes: Any) -> None:
        self._nodes.append(helper.make_node(kind, inputs, [out], **attributes))

    def _weight(self, array: NDArray[np.float32]) -> str:
        name = f"w{len(self._initializers)}"
        if array.ndim == 1:
            self._initializers.append(numpy_helper.from_array(array, name))
            return name
        self.weights[name] = np.ascontiguousarray(array)
        tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="memory")
        self._initializers.append(tensor)
        return name
