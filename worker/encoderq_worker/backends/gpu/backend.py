"""The GPU back end. It uses CUDA device 0: `devices.pin` makes that the chosen GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import cupy
from cupy.cuda import nvtx, runtime

from encoderq_kernels import launch
from encoderq_worker.backends.base import SLOTS, BatchOutput, EngineLost, PackedBatch
from encoderq_worker.backends.gpu.buckets import token_buckets
from encoderq_worker.backends.gpu.kernel_steps import launch_kernel
from encoderq_worker.backends.gpu.slot import Buffers, Slot
from encoderq_worker.backends.gpu.steps import Kernel, Step, assign_buffers
from encoderq_worker.backends.gpu.weights import Weights
from encoderq_worker.config import WorkerConfig
from encoderq_worker.errors import StartupError
from encoderq_worker.models.network import Network
from encoderq_worker.models.spec import ModelSpec

DEFAULT_NUM_TOKENS = 16384


class Library(Protocol):
    """What does the matrix products. It cuts the network into steps, and runs all but `Kernel`s."""

    @property
    def steps(self) -> Sequence[Step]: ...

    @property
    def scratch_bytes(self) -> int: ...

    def launch(self, step: Any, buffers: Buffers, weights: Sequence[cupy.ndarray]) -> None:
        """Enqueue on the current stream."""

    def profile(
        self, step: Any, buffers: Buffers, weights: Sequence[cupy.ndarray]
    ) -> dict[str, float]:
        """Launch, and give the microseconds of the step's parts, if the library can tell."""


def open_gpu(spec: ModelSpec, network: Network, config: WorkerConfig, matmul: str) -> "GpuBackend":
    try:
        return GpuBackend(spec, network, config, matmul)
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise StartupError(
            f"{error} Free some GPU memory, or lower --max-num-tokens or --gpu-weights-percent"
        ) from error
    except runtime.CUDARuntimeError as error:
        raise StartupError(
            f"CUDA failed: {error}. The GPU path needs a driver for CUDA 13 (580 or later); "
            "--backend cpu needs none"
        ) from error


class GpuBackend:
    def __init__(
        self, spec: ModelSpec, network: Network, config: WorkerConfig, matmul: str
    ) -> None:
        self.name = matmul
        self.device: str = runtime.getDeviceProperties(0)["name"].decode()
        self.max_batch_size = config.max_batch_size
        self.max_num_tokens = config.max_num_tokens or DEFAULT_NUM_TOKENS
        self.brief_num_tokens = self.max_num_tokens
        self.buckets = token_buckets(self.max_num_tokens, fine=matmul == "cublaslt")

        self._model = spec.name
        self._pooling = spec.pooling_modes[0]
        self._input, self._output = network.input, network.output
        self.library = self._open_library(network, config)
        self.weights = Weights(network.embeddings, self.library.steps, config.gpu_weights_percent)
        self.slots = [
            Slot(
                number,
                max_texts=self.max_batch_size,
                max_tokens=self.max_num_tokens,
                owners=assign_buffers(network.input, self.library.steps),
                output=network.output,
                scratch_bytes=self.library.scratch_bytes,
            )
            for number in range(SLOTS)
        ]
        for slot in self.slots:
            for tokens in self.buckets:
                slot.capture(tokens, self.forward)

    def forward_async(self, slot: int, batch: PackedBatch) -> None:
        with _call(f"{self._model} forward_async {len(batch.ids)} tokens"):
            self.slots[slot].start(batch)

    def forward_sync(self, slot: int) -> BatchOutput:
        with _call(f"{self._model} forward_sync"):
            return self.slots[slot].finish()

    def memory_bytes(self) -> int:
        free, total = runtime.memGetInfo()
        return int(total - free)

    def forward(self, buffers: Buffers, launched: Callable[[str], None] = lambda _: None) -> None:
        """Enqueue one pass on the current stream. `launched` hears each step's name after it."""

        @contextmanager
        def named(name: str) -> Iterator[None]:
            with _range(name):
                yield
            launched(name)

        values = buffers.values
        with named("embed"):
            launch.plan_tiles(buffers.texts, buffers.tiles)
            launch.embed(buffers.texts, buffers.ids, values[self._input], **self.weights.embeddings)
        for step, weights in self.weights.each(buffers.slot):
            with named(step.name):
                if isinstance(step, Kernel):
                    launch_kernel(step, buffers, weights)
                else:
                    self.library.launch(step, buffers, weights)
        with named("pool"):
            hidden = values[self._output]
            launch.pool(buffers.texts, buffers.normalize, hidden, buffers.pooled, self._pooling)

    def _open_library(self, network: Network, config: WorkerConfig) -> Library:
        if self.name == "cublaslt":
            from encoderq_worker.backends.cublaslt.library import CublasLt

            return CublasLt(network, self.max_num_tokens, fp8=config.precision == "fp8")
        from encoderq_worker.backends.tensorrt.engines import Engines

        return Engines(network, self.buckets, config.engine_cache, self.device)


@contextmanager
def _range(name: str) -> Iterator[None]:
    """Shows in NVIDIA's profilers, and costs next to nothing without one."""
    nvtx.RangePush(name)
    try:
        yield
    finally:
        nvtx.RangePop()


@contextmanager
def _call(name: str) -> Iterator[None]:
    try:
        with _range(name):
            yield
    except runtime.CUDARuntimeError:
        # After a fault in a kernel, every later CUDA call of the process fails too.
        try:
            runtime.deviceSynchronize()
        except runtime.CUDARuntimeError as error:
            raise EngineLost(f"the CUDA context is lost: {error}") from error
        raise
