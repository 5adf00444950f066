"""The CPU path, in FP32: ONNX Runtime, between the NumPy twins of the first and last kernels."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import onnxruntime
import psutil

from encoderq_kernels import twins
from encoderq_worker.backends.base import BatchOutput, PackedBatch
from encoderq_worker.backends.onnx_graph import OnnxGraph
from encoderq_worker.models.network import Network
from encoderq_worker.models.spec import ModelSpec

# A CPU gains little from batches longer than this, and live requests wait behind them.
_BATCH_SECONDS = 0.1
_MOST_TOKENS = 8192


class CpuEncoder:
    """Runs a batch in the caller's thread. It is also what a GPU's engines are checked against."""

    def __init__(self, spec: ModelSpec, network: Network) -> None:
        self._pooling = spec.pooling
        self._embeddings = network.embeddings
        graph = OnnxGraph(network)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        if hasattr(os, "sched_getaffinity"):
            # Left alone, it counts the machine's cores and not those that we may use.
            cores = psutil.cpu_count(logical=False) or 1
            options.intra_op_num_threads = min(len(os.sched_getaffinity(0)), max(cores, 2))
        # Between batches the cores are needed for tokenising.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        weights = [onnxruntime.OrtValue.ortvalue_from_numpy(w) for w in graph.weights.values()]
        if weights:
            options.add_external_initializers(list(graph.weights), weights)
        self._session = onnxruntime.InferenceSession(
            graph.serialized, options, providers=["CPUExecutionProvider"]
        )

    def forward(self, batch: PackedBatch) -> BatchOutput:
        tokens = twins.embed(batch.offsets, batch.ids, **vars(self._embeddings))
        lengths = np.diff(batch.offsets).astype(np.int64)
        hidden = self._session.run(None, {"tokens": tokens[None], "lengths": lengths})[0][0]
        pooled = twins.pool(batch.offsets, batch.normalize, hidden, self._pooling)
        return BatchOutput(np.asarray(pooled, np.float32), hidden if batch.wants_hidden else None)


class CpuBackend:
    name = "cpu"
    device = "CPU"

    def __init__(
        self, spec: ModelSpec, network: Network, max_batch_size: int, max_num_tokens: int | None
    ) -> None:
        self._encoder = CpuEncoder(spec, network)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"{spec.name}.cpu")
        self._running: dict[int, Future[BatchOutput]] = {}
        brief = min(max(self._tokens_within(_BATCH_SECONDS, spec), spec.max_tokens), _MOST_TOKENS)
        self.max_batch_size = max_batch_size
        self.max_num_tokens = max_num_tokens or brief
        self.brief_num_tokens = min(brief, self.max_num_tokens)

    def forward_async(self, slot: int, batch: PackedBatch) -> None:
        self._running[slot] = self._thread.submit(self._encoder.forward, batch)

    def forward_sync(self, slot: int) -> BatchOutput:
        return self._running.pop(slot).result()

    def memory_bytes(self) -> int:
        return int(psutil.Process().memory_info().rss)

    def _tokens_within(self, seconds: float, spec: ModelSpec) -> int:
        """Also warms the session."""
        batch = PackedBatch.of([np.zeros(min(64, spec.max_tokens), np.int32)] * 4)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            self._encoder.forward(batch)
            times.append(time.perf_counter() - start)
        return int(len(batch.ids) * seconds / min(times))
