"""Puts an ONNX graph together, node by node, and opens it in ONNX Runtime."""

import os
from typing import Any

import numpy as np
import onnxruntime
import psutil
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from encoderq_kernels.reference import Activation
from encoderq_worker.models.weights import Matrix, Weight

MICROSOFT = "com.microsoft"
_ACTIVATIONS: dict[Activation, tuple[str, dict[str, Any]]] = {
    "tanh": ("Tanh", {}),
    "relu": ("Relu", {}),
    "sigmoid": ("Sigmoid", {}),
    "gelu": ("Gelu", {"domain": MICROSOFT}),
    "gelu_tanh": ("FastGelu", {"domain": MICROSOFT}),
    "silu": ("QuickGelu", {"domain": MICROSOFT, "alpha": 1.0}),
}


def declared(name: str, kind: int = TensorProto.FLOAT, rank: int = 3) -> Any:
    return helper.make_tensor_value_info(name, kind, [None] * rank)


class GraphBuilder:
    """Builds a graph of named tensors. Matrices stay outside the model, which cannot pass 2 GB."""

    def __init__(self) -> None:
        self.inputs: list[Any] = []
        self._nodes: list[Any] = []
        self._initializers: list[TensorProto] = []
        self._outside: dict[str, NDArray[Any]] = {}

    def input(self, name: str, kind: int = TensorProto.FLOAT, rank: int = 3) -> str:
        if all(each.name != name for each in self.inputs):
            self.inputs.append(declared(name, kind, rank))
        return name

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.several(1, kind, *inputs, **attributes)[0]

    def several(self, count: int, kind: str, *inputs: str, **attributes: Any) -> list[str]:
        """A node with `count` outputs."""
        outputs = [f"t{len(self._nodes)}.{number}" for number in range(count)]
        self._nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs

    def constant(self, array: NDArray[Any]) -> str:
        name = f"w{len(self._initializers)}"
        if array.ndim <= 1:
            self._initializers.append(numpy_helper.from_array(array, name))
            return name
        self._outside[name] = np.ascontiguousarray(array)
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=kind, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="memory")
        self._initializers.append(tensor)
        return name

    def ints(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def linear(self, x: str, weight: Matrix, bias: Weight | None = None) -> str:
        return self.add_bias(self.node("MatMul", x, self.constant(np.asarray(weight).T)), bias)

    def add_bias(self, product: str, bias: Weight | None) -> str:
        if bias is None or not bias.any():
            return product
        return self.node("Add", product, self.constant(bias))

    def norm(self, x: str, gain: Weight, bias: Weight | None, eps: float) -> str:
        if bias is None:
            return self.node("SimplifiedLayerNormalization", x, self.constant(gain), epsilon=eps)
        affine = self.constant(gain), self.constant(bias)
        return self.node("LayerNormalization", x, *affine, epsilon=eps)

    def activate(self, x: str, activation: Activation) -> str:
        if activation == "identity":
            return x
        kind, attributes = _ACTIVATIONS[activation]
        return self.node(kind, x, **attributes)

    def open(self, output: str, rank: int) -> Any:
        """A session that gives `output`. It has its own copy of the matrices."""
        outputs = [declared(self.node("Identity", output), rank=rank)]
        graph = helper.make_graph(self._nodes, "graph", self.inputs, outputs, self._initializers)
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(MICROSOFT, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        if hasattr(os, "sched_getaffinity"):
            # Left alone, it counts the machine's cores and not those that we may use.
            cores = psutil.cpu_count(logical=False) or 1
            options.intra_op_num_threads = min(len(os.sched_getaffinity(0)), max(cores, 2))
        # Between batches the cores are needed for tokenising.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        weights = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, self._outside.values()))
        if weights:
            options.add_external_initializers(list(self._outside), weights)
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
