"""The heads that read every token: a tagger's, and SPLADE's.

They follow the graph, and only for a batch that wants them. Each method runs in its slot's stream.
"""

from dataclasses import replace
from typing import Protocol

import cupy
import numpy as np
from cupy.cuda import runtime

from encoderq_kernels import launch, twins
from encoderq_worker.backends.base import BatchOutput, PackedBatch
from encoderq_worker.backends.gpu.layers import Layers
from encoderq_worker.backends.gpu.weights import upload
from encoderq_worker.models.heads import Dense, Layer, TokenHead


class GpuTokenHead(Protocol):
    def reserve(self, slot: int, batch: PackedBatch) -> None:
        """Take the memory that `launch` needs, so that a batch cannot fail when half launched."""

    def launch(self, slot: int, texts: launch.Texts, hidden: cupy.ndarray) -> None:
        """`hidden` has the batch's tokens and no padding."""

    def collect(self, slot: int, batch: PackedBatch, output: BatchOutput) -> BatchOutput:
        """`output`, with this head's part."""


def open_token_head(
    head: TokenHead, words: cupy.ndarray | None, slot_tokens: list[int]
) -> GpuTokenHead:
    """`words` is the head's last matrix, if the GPU holds that already as the table of words."""
    if head.sparse is None:
        return _Logits(head.layers, slot_tokens)
    *transform, decoder = head.layers
    if not isinstance(decoder, Dense):
        raise TypeError("a masked-language head must end in a dense layer")
    if words is not None:
        matrix, bias = words, *upload([decoder.bias])
    else:
        matrix, bias = upload([decoder.weight, decoder.bias])
    return _Terms(transform, matrix, bias, head.sparse, slot_tokens)


class _Logits:
    def __init__(self, layers: list[Layer], slot_tokens: list[int]) -> None:
        self._labels = layers[-1].width
        self._layers = Layers(layers, exact_end=True)
        self._room = [self._layers.allocate(tokens) for tokens in slot_tokens]
        self._logits: dict[int, cupy.ndarray] = {}
        runtime.deviceSynchronize()

    def reserve(self, slot: int, batch: PackedBatch) -> None:
        """It has had its memory from the start."""

    def launch(self, slot: int, texts: launch.Texts, hidden: cupy.ndarray) -> None:  # noqa: ARG002
        self._logits[slot] = self._layers.launch(hidden, self._room[slot])

    def collect(self, slot: int, batch: PackedBatch, output: BatchOutput) -> BatchOutput:  # noqa: ARG002
        return replace(output, logits=self._logits.pop(slot).get()[:, : self._labels])


class _Terms:
    def __init__(
        self,
        transform: list[Layer],
        matrix: cupy.ndarray,
        bias: cupy.ndarray,
        pooling: twins.SparsePooling,
        slot_tokens: list[int],
    ) -> None:
        self._transform = Layers(transform, exact_end=False)
        self._room = [self._transform.allocate(tokens) for tokens in slot_tokens]
        self._decoder = matrix, bias
        self._pooling = pooling
        self._lists: dict[int, tuple[cupy.ndarray, ...]] = {}
        self._texts = [0] * len(slot_tokens)
        runtime.deviceSynchronize()

    def reserve(self, slot: int, batch: PackedBatch) -> None:
        """A text needs 12 bytes for each word, so there is room only for the most seen so far."""
        texts = self._texts[slot] = len(batch.normalize)
        if slot not in self._lists or len(self._lists[slot][0]) < texts:
            self._lists.pop(slot, None)
            cupy.get_default_memory_pool().free_all_blocks(cupy.cuda.get_current_stream())
            rows, words = 1 << (texts - 1).bit_length(), len(self._decoder[0])
            self._lists[slot] = (
                cupy.empty((rows, words), np.float32),
                cupy.empty((1 + rows, 2), np.int64),
                cupy.empty(rows * words, f"i{twins.TERM.itemsize}"),
            )

    def launch(self, slot: int, texts: launch.Texts, hidden: cupy.ndarray) -> None:
        weights, spans, terms = self._lists[slot]
        weights = weights[: self._texts[slot]]
        x = self._transform.launch(hidden, self._room[slot])
        launch.pool_sparse(texts, x, weights, *self._decoder, self._pooling)
        launch.list_terms(weights, spans, terms)

    def collect(self, slot: int, batch: PackedBatch, output: BatchOutput) -> BatchOutput:
        _, spans, terms = self._lists[slot]
        (_, total), *each = spans[: 1 + len(batch.normalize)].get().tolist()
        listed = terms[:total].get().view(twins.TERM)
        return replace(output, terms=np.fromiter((listed[a:b] for a, b in each), object))
