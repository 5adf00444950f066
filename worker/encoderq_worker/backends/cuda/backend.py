"""The GPU back end. It uses CUDA device 0: `devices.pin` makes that the chosen GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import cupy
import structlog
from cupy.cuda import runtime

from encoderq_kernels import launch, sources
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
from encoderq_worker.backends.cuda.gemm.base import GemmError, Operands, Problem
from encoderq_worker.backends.cuda.gemm.libraries import open_autotuner
from encoderq_worker.backends.cuda.graphs import token_buckets
from encoderq_worker.backends.cuda.heads import GpuTokenHead, TextHead, open_token_head
from encoderq_worker.backends.cuda.loader import Loader
from encoderq_worker.backends.cuda.plan import half_type, plan_steps
from encoderq_worker.backends.cuda.slot import Buffers, Slot
from encoderq_worker.backends.cuda.steps import HALF_TYPES, Gemm, Kernel, Step
from encoderq_worker.backends.cuda.weights import DeviceWeights
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.models.network import AllReduce, Network
from encoderq_worker.models.spec import ModelSpec

log = structlog.get_logger()

DEFAULT_NUM_TOKENS = 16384
# A model up to this wide gets twice as many. Its batches are so short that their overhead counts.
_NARROW = 768
_PRIORITY_NUM_TOKENS = 4096


def open_gpu(
    spec: ModelSpec,
    network: Network,
    config: WorkerConfig,
    communicator: Communicator | None = None,
) -> "GpuBackend":
    with opening("--max-model-len, --max-num-tokens or --gpu-weights-percent"):
        if config.precision == "fp8" and launch.capability() == sources.HOPPER:
            try:
                return GpuBackend(spec, network, config, communicator, scales_by_row=True)
            except GemmError as error:
                log.warning("going on without FP8 scales for each token", why=str(error))
        return GpuBackend(spec, network, config, communicator)


class GpuBackend:
    """Runs each batch as one CUDA graph. `config` must be one that `select` has resolved."""

    def __init__(
        self,
        spec: ModelSpec,
        network: Network,
        config: WorkerConfig,
        communicator: Communicator | None = None,
        scales_by_row: bool = False,
    ) -> None:
        """Load a network. One that is a rank's shard needs a `communicator`."""
        self._communicator = communicator
        #: Starts a batch. `Ranks` replaces it, so that every rank does.
        self.start: Callable[[Slot, PackedBatch], None] = Slot.start
        self.precision: str = config.precision
        self.device: str = runtime.getDeviceProperties(0)["name"].decode()
        self.max_batch_size = config.max_batch_size
        usual = DEFAULT_NUM_TOKENS * (2 if network.input.width <= _NARROW else 1)
        self.max_num_tokens = config.max_num_tokens or usual
        self.capped_num_tokens = self.overtaken_num_tokens = self.max_num_tokens
        self.buckets = token_buckets(self.max_num_tokens, fine=config.matmul != "tensorrt")
        # A text that is longer than a batch runs alone.
        self.buckets += [x for x in token_buckets(spec.max_tokens) if x > self.max_num_tokens]
        self._slot_tokens, self.priority_num_tokens = [self.buckets[-1]] * SLOTS, 0
        # Ranks run their passes in order, so there no batch can overtake another.
        if not communicator:
            self.priority_num_tokens = min(_PRIORITY_NUM_TOKENS, self.max_num_tokens)
            self._slot_tokens.append(self.priority_num_tokens)

        self._model, self._limits_keys = spec.name, spec.attends_to_split
        self._half = half = half_type(spec, config.precision)
        self._input, self._output = network.input, network.output
        self.shares_prefixes = config.share_prefixes
        steps = plan_steps(spec, network, config, scales_by_row)
        gemms = [step for step in steps if isinstance(step, Gemm)]
        problems = {Problem.of(step, half, tokens) for step in gemms for tokens in self.buckets}
        self.autotuner = open_autotuner(config.matmul, problems, config.engine_cache, self.device)
        #: The first of the libraries that may run its GEMMs.
        self.name = self.autotuner.names[0]
        with Loader(config.gpu_direct_storage, spec.name) as loader:
            self.weights = DeviceWeights(network, steps, half, loader, config.gpu_weights_percent)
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
                values=allocate_values(network, steps, half, most),
                output=network.output,
                pooled_width=spec.pooled_width,
                has_splits=spec.scores_texts or spec.pools_from_split or spec.attends_to_split,
                has_prefixes=self.shares_prefixes,
                scratch_bytes=self.autotuner.scratch_bytes,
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
                self.launch_step(step, buffers, weights)
        with named("pool"):
            self._text_head.launch(buffers, values[self._output])

    def launch_step(self, step: Step, buffers: Buffers, weights: Sequence[cupy.ndarray]) -> None:
        match step:
            case Gemm():
                problem, operands = self.gemm_of(step, buffers, weights)
                self.autotuner.kernel(problem, operands).launch(operands)
            case Kernel(op=AllReduce()) if self._communicator:
                self._communicator.all_reduce(buffers.values[step.inputs[0]])
            case Kernel():
                launch_kernel(step, buffers.values, weights, buffers.texts, buffers.tiles)

    def gemm_of(
        self, step: Gemm, buffers: Buffers, weights: Sequence[cupy.ndarray]
    ) -> tuple[Problem, Operands]:
        operands = Operands.of(step, buffers.values, weights, buffers.scratch, buffers.slot)
        return Problem.of(step, self._half, buffers.tokens), operands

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
            and self._half == HALF_TYPES["fp16"]
        ):
            words = self.weights.embeddings["token_embeddings"]

        @cache
        def opened() -> GpuTokenHead:
            if head is None:
                raise RuntimeError("the model has no head for tokens")
            return open_token_head(head, words, sizes)

        return opened
