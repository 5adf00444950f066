"""A head's layers on the GPU.

They run on a kernel of ours, whatever does the encoder's products: they are small, come in any
width and need no engine. Between layers, rows are FP16 and padded with zeros to a whole vector.
"""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from encoderq_kernels import launch
from encoderq_kernels.sources import WIDTH_MULTIPLE
from encoderq_worker.backends.gpu.weights import upload
from encoderq_worker.models.heads import Dense, Layer, LayerNorm, Normalize
from encoderq_worker.models.weights import Weight

#: For each layer: its output and, if it has a shortcut, that one's.
Room = list[list[cupy.ndarray]]


class Layers:
    """With `exact_end`, a last layer that is dense gives FP32: FP16 would make ties of logits."""

    def __init__(self, layers: Sequence[Layer], exact_end: bool) -> None:
        self._layers = layers
        self._exact_end = exact_end
        self._weights = [upload(_weights_of(layer)) for layer in layers]

    def allocate(self, rows: int) -> Room:
        room = []
        for layer in self._layers:
            shape, is_dense = (rows, _padded_width(layer.width)), isinstance(layer, Dense)
            is_exact = self._exact_end and is_dense and layer is self._layers[-1]
            room.append([cupy.empty(shape, np.float32 if is_exact else np.float16)])
            if isinstance(layer, Dense) and layer.shortcut is not None:
                room[-1].append(cupy.empty(shape, np.float16))
        return room

    def launch(self, x: cupy.ndarray, room: Room) -> cupy.ndarray:
        """Enqueue on the current stream. The result lies in `room`, and may have spare columns."""
        for layer, weights, arrays in zip(self._layers, self._weights, room, strict=True):
            out, *spare = (array[: len(x)] for array in arrays)
            if isinstance(layer, Dense):
                weight, bias, *shortcut = weights
                added = next(iter(spare), None)
                if added is not None:
                    launch.dense(x, added, *shortcut)
                launch.dense(x, out, weight, bias, layer.activation, added)
            elif isinstance(layer, LayerNorm):
                gain, bias = weights
                launch.norm(x, out, gain, bias, layer.eps, used_width=layer.width)
            else:
                launch.normalize_rows(None, None, x, out)
            x = out
        return x


def _weights_of(layer: Layer) -> list[Weight]:
    if isinstance(layer, Normalize):
        return []
    if isinstance(layer, LayerNorm):
        return [_padded(layer.gain), _padded(layer.bias)]
    shortcut = [] if layer.shortcut is None else [_padded(layer.shortcut), 0 * layer.bias]
    return [_padded(layer.weight), layer.bias, *shortcut]


def _padded_width(width: int) -> int:
    return width + -width % WIDTH_MULTIPLE


def _padded(array: NDArray[Any]) -> NDArray[Any]:
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % WIDTH_MULTIPLE)])
