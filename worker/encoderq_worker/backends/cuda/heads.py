"""What runs on the GPU after the encoder: pooling, a classifier's layers, and token heads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import cupy
import numpy as np
from numpy.typing import NDArray

from encoderq_kernels import launch, reference
from encoderq_kernels.sources import WIDTH_MULTIPLE
from encoderq_worker.backends.base import ALL_SLOTS, BatchOutput, PackedBatch
from encoderq_worker.backends.cuda.calls import finish_uploads
from encoderq_worker.backends.cuda.loader import upload
from encoderq_worker.backends.cuda.slot import Buffers
from encoderq_worker.models.heads import Dense, Layer, LayerNorm, Normalize, TokenHead
from encoderq_worker.models.network import Network
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.weights import Matrix, Weight

#: For each layer: its output and, if it has a shortcut, that one's.
LayerOutputs = list[list[cupy.ndarray]]


class Layers:
    """A head's layers. With `exact_end` a last dense one gives FP32, since FP16 logits tie."""

    def __init__(self, layers: Sequence[Layer], exact_end: bool) -> None:
        self._layers = layers
        self._exact_end = exact_end
        self._weights = [_in_fp16(*_weights_of(layer)) for layer in layers]

    def allocate(self, rows: int) -> LayerOutputs:
        outputs = []
        for layer in self._layers:
            shape, is_dense = (rows, _padded_width(layer.width)), isinstance(layer, Dense)
            is_exact = self._exact_end and is_dense and layer is self._layers[-1]
            outputs.append([cupy.zeros(shape, np.float32 if is_exact else np.float16)])
            if isinstance(layer, Dense) and layer.shortcut is not None:
                outputs[-1].append(cupy.zeros(shape, np.float16))
        return outputs

    def launch(self, x: cupy.ndarray, outputs: LayerOutputs) -> cupy.ndarray:
        """Enqueue on the current stream. The result is in `outputs`, and may have spare columns."""
        for layer, weights, arrays in zip(self._layers, self._weights, outputs, strict=True):
            out, *spare = (array[: len(x)] for array in arrays)
            if isinstance(layer, Dense):
                weight, bias, *shortcut = weights
                added = next(iter(spare), None)
                if added is not None:
                    launch.linear(x, added, shortcut[0], None)
                launch.linear(x, out, weight, bias, layer.activation, added=added)
            elif isinstance(layer, LayerNorm):
                gain, bias = weights
                launch.norm(x, out, gain, bias, layer.eps, used_width=layer.width)
            else:
                launch.normalize_rows(None, None, x, out)
            x = out
        return x


def _in_fp16(*weights: Matrix) -> list[cupy.ndarray]:
    return upload([weight.astype(np.float16) for weight in weights])


def _weights_of(layer: Layer) -> list[Weight]:
    if isinstance(layer, Normalize):
        return []
    if isinstance(layer, LayerNorm):
        return [_padded(layer.gain), _padded(layer.bias)]
    shortcut = [] if layer.shortcut is None else [_padded(layer.shortcut)]
    return [_padded(np.asarray(layer.weight)), layer.bias, *shortcut]


def _padded_width(width: int) -> int:
    return width + -width % WIDTH_MULTIPLE


def _padded(array: NDArray[Any]) -> NDArray[Any]:
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % WIDTH_MULTIPLE)])


class TextHead:
    def __init__(self, spec: ModelSpec, network: Network, max_texts: int) -> None:
        self._modes = spec.pooling_modes
        self._pools_from_split = spec.pools_from_split
        self._is_plain = len(self._modes) == 1 and not network.text_layers
        self._layers = Layers(network.text_layers, exact_end=True)
        self._outputs = [self._layers.allocate(max_texts) for _ in range(ALL_SLOTS)]
        shape = (
            ALL_SLOTS,
            0 if self._is_plain else max_texts,
            len(self._modes) * network.output.width,
        )
        self._joined = cupy.zeros(shape, np.float16)

    def launch(self, buffers: Buffers, hidden: cupy.ndarray) -> None:
        """Enqueue on the current stream. It writes `buffers.pooled`."""
        texts, out = buffers.texts, buffers.pooled
        skips = buffers.splits if self._pools_from_split else None
        if self._is_plain:
            launch.pool(texts, buffers.normalize, hidden, out, self._modes[0], skips)
            return
        # Rows past the last text go through the layers too, and no other row reads them.
        joined, width = self._joined[buffers.slot, : len(out)], hidden.shape[1]
        for number, mode in enumerate(self._modes):
            part = joined[:, number * width : (number + 1) * width]
            launch.pool(texts, None, hidden, part, mode, skips)
        rows = self._layers.launch(joined, self._outputs[buffers.slot])
        launch.normalize_rows(texts, buffers.normalize, rows, out)


class GpuTokenHead(Protocol):
    def reserve(self, slot: int, batch: PackedBatch) -> None:
        """Take the memory that `launch` needs, so that a batch cannot fail when half launched."""

    def launch(self, slot: int, texts: launch.Texts, hidden: cupy.ndarray) -> None:
        """Enqueue the head. `hidden` has the batch's tokens and no padding."""

    def collect(self, slot: int, batch: PackedBatch, output: BatchOutput) -> BatchOutput:
        """Give `output` with this head's part added."""


def open_token_head(
    head: TokenHead, words: cupy.ndarray | None, slot_tokens: list[int]
) -> GpuTokenHead:
    """Put a token head on the GPU. `words` is its last matrix, if the embeddings are that too."""
    if head.sparse is None:
        return _Logits(head.layers, slot_tokens)
    *transform, decoder = head.layers
    if not isinstance(decoder, Dense):
        raise TypeError("a masked-language head must end in a dense layer")
    if words is not None:
        matrix, bias = words, *_in_fp16(decoder.bias)
    else:
        matrix, bias = _in_fp16(decoder.weight, decoder.bias)
    return _Terms(transform, matrix, bias, head.sparse, slot_tokens)


class _Logits:
    def __init__(self, layers: list[Layer], slot_tokens: list[int]) -> None:
        self._labels = layers[-1].width
        self._layers = Layers(layers, exact_end=True)
        self._outputs = [self._layers.allocate(tokens) for tokens in slot_tokens]
        self._logits: dict[int, cupy.ndarray] = {}
        finish_uploads()

    def reserve(self, slot: int, batch: PackedBatch) -> None:
        """Do nothing: its memory is allocated from the start."""

    def launch(self, slot: int, texts: launch.Texts, hidden: cupy.ndarray) -> None:  # noqa: ARG002
        self._logits[slot] = self._layers.launch(hidden, self._outputs[slot])

    def collect(self, slot: int, batch: PackedBatch, output: BatchOutput) -> BatchOutput:  # noqa: ARG002
        return replace(output, logits=self._logits.pop(slot).get()[:, : self._labels])


class _Terms:
    def __init__(
        self,
        transform: list[Layer],
        matrix: cupy.ndarray,
        bias: cupy.ndarray,
        pooling: reference.SparsePooling,
        slot_tokens: list[int],
    ) -> None:
        self._transform = Layers(transform, exact_end=False)
        self._outputs = [self._transform.allocate(tokens) for tokens in slot_tokens]
        self._decoder = matrix, bias
        self._pooling = pooling
        self._lists: dict[int, tuple[cupy.ndarray, ...]] = {}
        self._texts = [0] * len(slot_tokens)
        finish_uploads()

    def reserve(self, slot: int, batch: PackedBatch) -> None:
        """Allocate for the most texts seen so far, since each takes 12 bytes for every word."""
        texts = self._texts[slot] = len(batch.normalize)
        if slot not in self._lists or len(self._lists[slot][0]) < texts:
            self._lists.pop(slot, None)
            cupy.get_default_memory_pool().free_all_blocks(cupy.cuda.get_current_stream())
            rows, words = 1 << (texts - 1).bit_length(), len(self._decoder[0])
            self._lists[slot] = (
                cupy.empty((rows, words), np.float32),
                cupy.empty((1 + rows, 2), np.int64),
                cupy.empty(rows * words, f"i{reference.TERM.itemsize}"),
            )

    def launch(self, slot: int, texts: launch.Texts, hidden: cupy.ndarray) -> None:
        weights, spans, terms = self._lists[slot]
        weights = weights[: self._texts[slot]]
        x = self._transform.launch(hidden, self._outputs[slot])
        launch.pool_sparse(texts, x, weights, *self._decoder, self._pooling)
        launch.list_terms(weights, spans, terms)

    def collect(self, slot: int, batch: PackedBatch, output: BatchOutput) -> BatchOutput:
        _, spans, terms = self._lists[slot]
        (_, total), *each = spans[: 1 + len(batch.normalize)].get().tolist()
        listed = terms[:total].get().view(reference.TERM)
        return replace(output, terms=np.fromiter((listed[a:b] for a, b in each), object))
