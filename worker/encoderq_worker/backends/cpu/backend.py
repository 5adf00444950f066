"""The CPU path: ONNX Runtime, in FP32 or int8, with embedding and pooling in NumPy."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import psutil
from numpy.typing import NDArray

from encoderq_kernels import reference
from encoderq_worker.backends.base import BatchOutput, PackedBatch
from encoderq_worker.backends.cpu.numpy_encoder import NumpyEncoder
from encoderq_worker.backends.cpu.onnx_graph import OnnxEncoder, OnnxLayers
from encoderq_worker.models.network import Network
from encoderq_worker.models.spec import ModelSpec

# A CPU gains little from batches longer than this, and live requests wait behind them.
_BATCH_SECONDS = 0.1
# A text that is longer than a batch runs alone.
_LEAST_TOKENS, _MOST_TOKENS = 512, 8192
# A token has a logit for each word of the vocabulary, so only this many tokens' are held at once.
_SPARSE_TOKENS = 256


class CpuEncoder:
    """Runs a batch in the caller's thread."""

    def __init__(
        self,
        spec: ModelSpec,
        network: Network,
        from_files: bool = False,
        int8: bool = False,
        shares_prefixes: bool = False,
    ) -> None:
        """Load a network. `from_files` leaves its matrices on disk, and reads them for each batch.

        That is how a GPU's answers are checked, in little memory whatever the model's size.
        """
        self.spec = spec
        self._embeddings = network.embeddings
        self._encoder: NumpyEncoder | OnnxEncoder
        if from_files:
            self._encoder = NumpyEncoder(network)
        else:
            self._encoder = OnnxEncoder(network, spec.attends_to_split, int8, shares_prefixes)
            table = np.asarray(network.embeddings.token_embeddings)
            self._embeddings = replace(network.embeddings, token_embeddings=table)
        self._text_layers = OnnxLayers(network.text_layers) if network.text_layers else None
        self._head = network.token_head

    def forward(self, batch: PackedBatch) -> BatchOutput:
        tables = vars(self._embeddings)
        tokens = reference.embed(batch.offsets, batch.ids, splits=batch.splits, **tables)
        attended = batch.splits if self.spec.attends_to_split else None
        if isinstance(self._encoder, OnnxEncoder):
            hidden = self._encoder.run(tokens, batch.offsets, attended, batch.prefixes)
        else:
            hidden = self._encoder.run(tokens, batch.offsets, attended)
        logits = terms = None
        if batch.wants_head and self._head:
            if self._head.sparse:
                terms = self._terms(hidden, batch.offsets, self._head.sparse)
            else:
                logits = self._token_layers.run(hidden)
        pooled = self._pool(hidden, batch)
        return BatchOutput(pooled, hidden if batch.wants_hidden else None, logits, terms)

    @cached_property
    def _token_layers(self) -> OnnxLayers:
        """Made at first use: a masked-language head is large, and many never ask for it."""
        return OnnxLayers(self._head.layers if self._head else [])

    def _pool(self, hidden: reference.Floats, batch: PackedBatch) -> NDArray[np.float32]:
        skips = batch.splits if self.spec.pools_from_split else None
        as_it_is = np.zeros_like(batch.normalize)
        pooled = np.hstack(
            [
                reference.pool(batch.offsets, as_it_is, hidden, mode, skips)
                for mode in self.spec.pooling_modes
            ]
        )
        if self._text_layers:
            pooled = self._text_layers.run(pooled)
        return np.asarray(reference.normalize_rows(batch.normalize, pooled), np.float32)

    def _terms(
        self, hidden: reference.Floats, offsets: reference.Ints, pooling: reference.SparsePooling
    ) -> NDArray[np.object_]:
        combine = np.maximum if pooling.reduce == "max" else np.add
        weights = np.zeros((len(offsets) - 1, self.spec.config["vocab_size"]), np.float32)
        for start, end in pairwise([*range(0, len(hidden), _SPARSE_TOKENS), len(hidden)]):
            (texts,) = np.diff(within := offsets.clip(start, end)).nonzero()
            logits = self._token_layers.run(hidden[start:end])
            part = reference.pool_sparse(np.unique(within) - start, logits, pooling)
            weights[texts] = combine(weights[texts], part)
        return np.fromiter(map(reference.list_terms, weights), object)


class CpuBackend:
    """Runs batches one after another, on a thread of its own."""

    name = "cpu"
    device = "CPU"
    priority_num_tokens = 0

    def __init__(
        self,
        spec: ModelSpec,
        network: Network,
        max_batch_size: int,
        max_num_tokens: int | None,
        int8: bool = False,
        shares_prefixes: bool = False,
    ) -> None:
        self.shares_prefixes = shares_prefixes
        self.precision = "int8" if int8 else "fp32"
        self._encoder = CpuEncoder(spec, network, int8=int8, shares_prefixes=shares_prefixes)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"{spec.name}.cpu")
        self._running: dict[int, Future[BatchOutput]] = {}
        least = min(spec.max_tokens, _LEAST_TOKENS)
        capped = min(max(self._tokens_within(_BATCH_SECONDS, spec), least), _MOST_TOKENS)
        self.max_batch_size = max_batch_size
        self.max_num_tokens = max_num_tokens or capped
        self.capped_num_tokens = min(capped, self.max_num_tokens)
        self.overtaken_num_tokens = self.max_num_tokens
        self.buckets: list[int] = []

    def forward_async(self, slot: int, batch: PackedBatch) -> None:
        self._running[slot] = self._thread.submit(self._encoder.forward, batch)

    def is_done(self, slot: int) -> bool:
        return self._running[slot].done()

    def when_done(self, slot: int, callback: Callable[[], None]) -> None:
        self._running[slot].add_done_callback(lambda _: callback())

    def forward_sync(self, slot: int) -> BatchOutput:
        return self._running.pop(slot).result()

    def memory_bytes(self) -> int:
        return int(psutil.Process().memory_info().rss)

    def _tokens_within(self, seconds: float, spec: ModelSpec) -> int:
        """Measure how many tokens run in this time, which also warms the session."""
        batch = PackedBatch.of([np.zeros(min(64, spec.max_tokens), np.int32)] * 4)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            self._encoder.forward(batch)
            times.append(time.perf_counter() - start)
        return int(len(batch.ids) * seconds / min(times))
