"""One micro-batch's own stream and buffers, and a CUDA graph of the whole pass for each bucket."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import cupy
import cupyx
import numpy as np

from encoderq_kernels import launch
from encoderq_worker.backends.base import BatchOutput, PackedBatch
from encoderq_worker.backends.cuda import pinned
from encoderq_worker.backends.cuda.activations import Values
from encoderq_worker.backends.cuda.graphs import Graphs
from encoderq_worker.models.network import Value


@dataclass(frozen=True)
class Buffers:
    """A slot's device arrays, cut to one bucket."""

    slot: int
    tokens: int
    texts: launch.Texts
    normalize: cupy.ndarray
    #: Only for a model that uses them.
    splits: cupy.ndarray | None
    ids: cupy.ndarray
    tiles: cupy.ndarray
    scratch: cupy.ndarray
    values: Values
    pooled: cupy.ndarray


class Slot:
    """The stream, the buffers and the graphs for one batch in flight."""

    def __init__(
        self,
        number: int,
        *,
        max_texts: int,
        max_tokens: int,
        overtakes: bool,
        values: Values,
        output: Value,
        pooled_width: int,
        has_splits: bool,
        has_prefixes: bool,
        scratch_bytes: int,
    ) -> None:
        self.number = number
        self._values = values
        # The blocks of a stream with priority take each multiprocessor as soon as it has room.
        self.stream = cupy.cuda.Stream(non_blocking=True, priority=-1 if overtakes else 0)
        self._graphs: Graphs
        self._batch: PackedBatch | None = None

        # All input is one array, so that one copy brings it.
        for_texts = [2 * max_texts * has_prefixes, max_texts, max_texts * has_splits]
        self._cuts = list(accumulate([1, max_texts + 1, *for_texts]))
        self._has_splits, self._has_prefixes = has_splits, has_prefixes
        self._host_input = cupyx.zeros_pinned(self._cuts[-1] + max_tokens, np.int32)
        self._count, self._offsets, self._prefixes, self._normalize, self._splits, self._ids = (
            np.split(self._host_input, self._cuts)
        )
        self._host_pooled = cupyx.empty_pinned((max_texts, pooled_width), np.float32)
        self._host_hidden = cupyx.empty_pinned((max_tokens, output.width), np.float16)

        with self.stream:
            self._input = cupy.zeros(len(self._host_input), np.int32)
            self._tiles = launch.allocate_tiles(max_tokens, max_texts)
            self._scratch = cupy.zeros(max(scratch_bytes, 1), np.uint8)
        self.hidden = values[output]
        count, offsets, prefixes, *_ = cupy.split(self._input, self._cuts)
        self.texts = launch.Texts(count, offsets, prefixes if has_prefixes else None)

    def capture(self, buckets: list[int], forward: Callable[[Buffers], None]) -> None:
        def enqueue(tokens: int) -> None:
            used = self._host_input[: self._cuts[-1] + tokens]
            pinned.copy(self._input.data.ptr, used, self.stream, up=True)
            forward(self.buffers(tokens))

        self._graphs = Graphs(self.stream, buckets, enqueue)

    def bucket_of(self, batch: PackedBatch) -> int:
        return self._graphs.padded(len(batch.ids))

    def buffers(self, tokens: int) -> Buffers:
        *_, normalize, splits, ids = cupy.split(self._input, self._cuts)
        return Buffers(
            slot=self.number,
            tokens=tokens,
            texts=self.texts,
            normalize=normalize,
            splits=splits if self._has_splits else None,
            ids=ids,
            tiles=self._tiles,
            scratch=self._scratch,
            values={tensor: array[:tokens] for tensor, array in self._values.items()},
            # The pooling kernel writes to the host itself. A copy in the graph would have to be of
            # the most texts that there can be.
            pooled=pinned.seen_from_device(self._host_pooled[:tokens]),
        )

    def start(self, batch: PackedBatch) -> None:
        texts, tokens = len(batch.normalize), len(batch.ids)
        self._count[0] = texts
        self._offsets[: texts + 1] = batch.offsets
        self._normalize[:texts] = batch.normalize
        if self._has_splits:
            self._splits[:texts] = 0 if batch.splits is None else batch.splits
        if self._has_prefixes:
            self._prefixes[: 2 * texts] = 0 if batch.prefixes is None else batch.prefixes.ravel()
        self._ids[:tokens] = batch.ids
        self._batch = batch
        self._graphs.launch(tokens)
        if batch.wants_hidden:
            pinned.copy(self.hidden.data.ptr, self._host_hidden[:tokens], self.stream, up=False)

    @property
    def is_done(self) -> bool:
        return bool(self.stream.done)

    def finish(self) -> BatchOutput:
        batch, self._batch = self._batch, None
        if batch is None:
            raise RuntimeError("no batch was started in this slot")
        self.stream.synchronize()
        hidden = self._host_hidden[: len(batch.ids)].copy() if batch.wants_hidden else None
        return BatchOutput(self._host_pooled[: len(batch.normalize)].copy(), hidden)
