"""The GPU back end. It uses CUDA device 0: `devices.pin` makes that the chosen GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import cupy
from cupy.cuda import runtime

from encoderq_kernels import launch
from encoderq_worker.backends.base import PRIORITY_SLOT, SLOTS, BatchOutput, PackedBatch
from encoderq_worker.backends.cuda.activations import allocate_values, launch_kernel
from encoderq_worker.backends.cuda.calls import (
    Watcher,
    call,
    finish_uploads,
    nvtx_range,
    opening,
    used_memory_bytes,
)
from encoderq_worker.backends.cuda.communicator import Communicator
from encoderq_worker.backends.cuda.graphs import token_buckets
from encoderq_worker.backends.cuda.heads import GpuTokenHead, TextHead, open_token_head
from encoderq_worker.backends.cuda.loader import Loader
from encoderq_worker.backends.cuda.slot import Buffers, Slot
from encoderq_worker.backends.cuda.steps import HALF_TYPES, Kernel, Step
from encoderq_worker.backends.cuda.weights import DeviceWeights
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.models.network import AllReduce, Network
from encoderq_worker.models.spec import ModelSpec

DEFAULT_NUM_TOKENS = 16384
# A model up to this wide gets twice as many, or a batch would be done before the next was packed.
_NARROW = 512
_PRIORITY_NUM_TOKENS = 4096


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


def open_gpu(
    spec: ModelSpec,
    network: Network,
    config: WorkerConfig,
    matmul: str,
    communicator: Communicator | None = None,
) -> "GpuBackend":
    with opening("--max-model-len, --max-num-tokens or --gpu-weights-percent"):
        return GpuBackend(spec, network, config, matmul, communicator)


class GpuBackend:
    """Runs each batch as one CUDA graph. `config.precision` must not be `auto`."""

    def __init__(
        self,
        spec: ModelSpec,
        network: Network,
        config: WorkerConfig,
        matmul: str,
        communicator: Communicator | None = None,
    ) -> None:
        """Load a network. One that is a rank's shard needs a `communicator`."""
        self.name = matmul
        self._communicator = communicator
        #: Starts a batch. `Ranks` replaces it, so that every rank does.
        self.start: Callable[[Slot, PackedBatch], None] = Slot.start
        self.precision: str = config.precision
        self.device: str = runtime.getDeviceProperties(0)["name"].decode()
        self.max_batch_size = config.max_batch_size
        usual = DEFAULT_NUM_TOKENS * (2 if network.input.width <= _NARROW else 1)
        self.max_num_tokens = config.max_num_tokens or usual
        self.capped_num_tokens = self.overtaken_num_tokens = self.max_num_tokens
        self.buckets = token_buckets(self.max_num_tokens, fine=matmul == "cublaslt")
        # A text that is longer than a batch runs alone.
        self.buckets += [x for x in token_buckets(spec.max_tokens) if x > self.max_num_tokens]
        self._slot_tokens, self.priority_num_tokens = [self.buckets[-1]] * SLOTS, 0
        # Ranks run their passes in order, so there no batch can overtake another.
        if not communicator:
            self.priority_num_tokens = min(_PRIORITY_NUM_TOKENS, self.max_num_tokens)
            self._slot_tokens.append(self.priority_num_tokens)

        self._model, self._limits_keys = spec.name, spec.attends_to_split
        self._half = half = HALF_TYPES[config.precision]
        self._input, self._output = network.input, network.output
        self.library = self._open_library(spec, network, config)
        with Loader(config.gpu_direct_storage, spec.name) as loader:
            self.weights = DeviceWeights(
                network, self.library.steps, half, loader, config.gpu_weights_percent
            )
        self._text_head = TextHead(spec, network, self.max_batch_size)
        self._token_head = self._lazy_token_head(network)
        self._watcher = Watcher(f"{spec.name}.watcher")
        self._with_head: dict[int, PackedBatch] = {}
        self.slots = [
            Slot(
                number,
                max_texts=self.max_batch_size,
                max_tokens=most,
                overtakes=number == PRIORITY_SLOT,
                values=allocate_values(network, self.library.steps, half, most),
                output=network.output,
                pooled_width=spec.pooled_width,
                has_splits=spec.scores_texts or spec.pools_from_split or spec.attends_to_split,
                scratch_bytes=self.library.scratch_bytes,
            )
            for number, most in enumerate(self._slot_tokens)
        ]
        finish_uploads()
        for slot, most in zip(self.slots, self._slot_tokens, strict=True):
            slot.capture([tokens for tokens in self.buckets if tokens <= most], self.forward)

    def forward_async(self, slot: int, batch: PackedBatch) -> None:
        with call(f"{self._model} forward_async {len(batch.ids)} tokens"):
            if batch.wants_head:
                self._start_with_head(slot, batch)
            else:
                self.start(self.slots[slot], batch)

    def is_done(self, slot: int) -> bool:
        return self.slots[slot].is_done

    def when_done(self, slot: int, callback: Callable[[], None]) -> None:
        self._watcher.watch(self.slots[slot].stream, callback)

    def forward_sync(self, slot: int) -> BatchOutput:
        with call(f"{self._model} forward_sync"):
            batch = self._with_head.pop(slot, None)
            output = self.slots[slot].finish()
            if batch is None:
                return output
            with self.slots[slot].stream:
                return self._token_head().collect(slot, batch, output)

    def memory_bytes(self) -> int:
        return used_memory_bytes()

    def forward(self, buffers: Buffers, launched: Callable[[str], None] = lambda _: None) -> None:
        """Enqueue one pass on the current stream. `launched` hears each step's name after it."""

        @contextmanager
        def named(name: str) -> Iterator[None]:
            with nvtx_range(name):
                yield
            launched(name)

        values = buffers.values
        with named("embed"):
            attended = buffers.splits if self._limits_keys else None
            launch.plan_tiles(buffers.texts, buffers.tiles, attended)
            tables, x = self.weights.embeddings, values[self._input]
            launch.embed(buffers.texts, buffers.ids, x, splits=buffers.splits, **tables)
        for step, weights in self.weights.each(buffers.slot):
            with named(step.name):
                if not isinstance(step, Kernel):
                    self.library.launch(step, buffers, weights)
                elif self._communicator and isinstance(step.op, AllReduce):
                    self._communicator.all_reduce(values[step.inputs[0]])
                else:
                    launch_kernel(step, values, weights, buffers.texts, buffers.tiles)
        with named("pool"):
            self._text_head.launch(buffers, values[self._output])

    def _start_with_head(self, number: int, batch: PackedBatch) -> None:
        slot, head = self.slots[number], self._token_head()
        with slot.stream:
            head.reserve(number, batch)
            self.start(slot, batch)
            head.launch(number, slot.texts, slot.hidden[: len(batch.ids)])
        self._with_head[number] = batch

    def _lazy_token_head(self, network: Network) -> Callable[[], GpuTokenHead]:
        """Open the token head at first use: a masked-language head is large, and often unused."""
        head, sizes, words = network.token_head, self._slot_tokens, None
        # The head reads all of the table for every few tokens, and the host is too far for that.
        if (
            head
            and head.ends_in(network.embeddings.token_embeddings)
            and not self.weights.embeddings_on_host
            and self.precision != "bf16"
        ):
            words = self.weights.embeddings["token_embeddings"]

        @cache
        def opened() -> GpuTokenHead:
            if head is None:
                raise RuntimeError("the model has no head for tokens")
            return open_token_head(head, words, sizes)

        return opened

    def _open_library(self, spec: ModelSpec, network: Network, config: WorkerConfig) -> Library:
        if self.name == "cublaslt":
            from encoderq_worker.backends.cuda.cublaslt.library import CublasLt

            # The tanh form of GELU leaves vectors alone, but can move a logit by 0.02.
            exact_gelu = spec.scores_texts or "tag" in spec.tasks
            return CublasLt(network, self.max_num_tokens, config.precision, exact_gelu)
        from encoderq_worker.backends.cuda.tensorrt.engines import Engines

        return Engines(network, self._half, self.buckets, config.engine_cache, self.device)
