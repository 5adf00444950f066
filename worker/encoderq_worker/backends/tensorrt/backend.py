"""The GPU back end. It uses CUDA device 0: `devices.pin` makes that the chosen GPU."""

import cupy
import numpy as np
from cupy.cuda import runtime

from encoderq_kernels import launch
from encoderq_worker.backends.base import SLOTS, BatchOutput, EngineLost, PackedBatch
from encoderq_worker.backends.tensorrt import segments
from encoderq_worker.backends.tensorrt.engines import load_engines
from encoderq_worker.backends.tensorrt.segments import Segment
from encoderq_worker.backends.tensorrt.slot import Buffers, Slot
from encoderq_worker.config import WorkerConfig
from encoderq_worker.errors import StartupError
from encoderq_worker.models.network import Attention, Gelu, Network, Weight
from encoderq_worker.models.spec import ModelSpec

DEFAULT_NUM_TOKENS = 16384
_SMALLEST_BUCKET = 32


def token_buckets(max_num_tokens: int) -> list[int]:
    doublings = (_SMALLEST_BUCKET << shift for shift in range(max_num_tokens.bit_length()))
    return [*(tokens for tokens in doublings if tokens < max_num_tokens), max_num_tokens]


def open_tensorrt(spec: ModelSpec, network: Network, config: WorkerConfig) -> "TensorRtBackend":
    try:
        return TensorRtBackend(spec, network, config)
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise StartupError(f"{error} Free some GPU memory, or lower --max-num-tokens") from error
    except runtime.CUDARuntimeError as error:
        raise StartupError(
            f"CUDA failed: {error}. The GPU path needs a driver for CUDA 13 (580 or later); "
            "--backend cpu needs none"
        ) from error


class TensorRtBackend:
    name = "tensorrt"

    def __init__(self, spec: ModelSpec, network: Network, config: WorkerConfig) -> None:
        self.device: str = runtime.getDeviceProperties(0)["name"].decode()
        self.max_batch_size = config.max_batch_size
        self.max_num_tokens = config.max_num_tokens or DEFAULT_NUM_TOKENS
        self.brief_num_tokens = self.max_num_tokens
        self.buckets = token_buckets(self.max_num_tokens)

        self._pooling = spec.pooling
        self._input, self._output = network.input, network.output
        self._steps = segments.split(network)
        self._embeddings = {
            name: _upload(part) if isinstance(part, np.ndarray) else part
            for name, part in vars(network.embeddings).items()
        }
        self._weights = {
            step: [_upload(weight) for weight in step.weights]
            for step in self._steps
            if isinstance(step, Segment)
        }
        runtime.deviceSynchronize()
        shapes = {segment.shape for segment in self._weights}
        keys = [(shape, tokens) for shape in shapes for tokens in self.buckets]
        self._engines = load_engines(keys, config.engine_cache, self.device)

        owners = segments.assign_buffers(network, self._steps)
        scratch_bytes = max((engine.scratch_bytes for engine in self._engines.values()), default=0)
        self._slots = [
            Slot(
                number,
                max_texts=self.max_batch_size,
                max_tokens=self.max_num_tokens,
                owners=owners,
                output=network.output,
                scratch_bytes=scratch_bytes,
            )
            for number in range(SLOTS)
        ]
        for slot in self._slots:
            for tokens in self.buckets:
                slot.capture(tokens, self._forward)

    def forward_async(self, slot: int, batch: PackedBatch) -> None:
        try:
            self._slots[slot].start(batch)
        except runtime.CUDARuntimeError:
            _raise_if_lost()
            raise

    def forward_sync(self, slot: int) -> BatchOutput:
        try:
            return self._slots[slot].finish()
        except runtime.CUDARuntimeError:
            _raise_if_lost()
            raise

    def memory_bytes(self) -> int:
        free, total = runtime.memGetInfo()
        return int(total - free)

    def _forward(self, buffers: Buffers) -> None:
        values = buffers.values
        launch.plan_tiles(buffers.texts, buffers.tiles)
        launch.embed(buffers.texts, buffers.ids, values[self._input], **self._embeddings)
        for step in self._steps:
            inputs = [values[value] for value in step.inputs]
            match step:
                case Gelu():
                    launch.gelu(inputs[0])
                case Attention():
                    launch.attention(buffers.tiles, inputs[0], values[step.out], step.heads)
                case Segment():
                    outputs = [values[value] for value in step.outputs]
                    self._engines[step.shape, buffers.tokens].launch(
                        buffers.slot, buffers.scratch, x=inputs, w=self._weights[step], y=outputs
                    )
        hidden = values[self._output]
        launch.pool(buffers.texts, buffers.normalize, hidden, buffers.pooled, self._pooling)


def _upload(weight: Weight) -> cupy.ndarray:
    return cupy.asarray(weight.astype(np.float16))


def _raise_if_lost() -> None:
    """After a fault in a kernel, every later CUDA call of the process fails too."""
    try:
        runtime.deviceSynchronize()
    except runtime.CUDARuntimeError as error:
        raise EngineLost(f"the CUDA context is lost: {error}") from error
