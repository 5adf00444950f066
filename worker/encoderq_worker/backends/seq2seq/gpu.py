"""An encoder-decoder on the GPU, by kernels of our own, with a CUDA graph for each size of pass."""

from dataclasses import replace

import cupy
import numpy as np
from cupy.cuda import runtime

from encoderq_kernels.decoder_reference import CHOICE, MAX_FED, ROW, Rows
from encoderq_kernels.reference import Floats
from encoderq_worker.backends.cuda import pinned
from encoderq_worker.backends.cuda.calls import call, used_memory_bytes
from encoderq_worker.backends.cuda.graphs import Graphs, token_buckets
from encoderq_worker.backends.cuda.loader import Loader
from encoderq_worker.backends.seq2seq.base import (
    DecoderBackend,
    DecoderStep,
    StepOutput,
    lookahead_for,
)
from encoderq_worker.backends.seq2seq.gpu_encoder import OPS, GpuEncoder, Staged, allocate, in_fp16
from encoderq_worker.backends.seq2seq.passes import DecoderPass, slot_values
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.models.stacks import GenerationConfig, Stacks

_MOST_SLOTS = 2048
# Of the memory that is free at the start.
_CACHE_SHARE = 0.25
_NUM_TOKENS = 12_288
_ROWS_FOR_LOOKAHEAD = 4 * MAX_FED
_PADDING = np.zeros((), ROW)
_PADDING["slot"] = -1


class GpuDecoder(DecoderBackend):
    name = "cuda"
    precision = "fp16"
    lookahead_batch_size = 8
    steps_live_alone = False

    def __init__(
        self, model: Stacks, search: GenerationConfig, slot_tokens: int, config: WorkerConfig
    ) -> None:
        self.device = runtime.getDeviceProperties(0)["name"].decode()
        self.search, self.lookahead = search, lookahead_for(model)
        cache_bytes = _CACHE_SHARE * runtime.memGetInfo()[0]
        fitting = int(cache_bytes / (2 * slot_values(model, search, slot_tokens)))
        self.max_batch_size = slots = config.decoder_slots or min(max(fitting, 1), _MOST_SLOTS)
        self.max_num_tokens = config.max_num_tokens or max(_NUM_TOKENS, slot_tokens)
        self.max_rows = slots + _ROWS_FOR_LOOKAHEAD
        self._steps: list[DecoderStep] = []
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._chosen = cupy.cuda.Event(disable_timing=True)
        with Loader(config.gpu_direct_storage) as loader:
            weights = in_fp16(model._replace(audio_frontend=None), loader)
        with self._stream:
            self._decoder = DecoderPass(
                OPS,
                weights,
                allocate,
                np.float16,
                self.max_rows,
                search=replace(search, allowed=cupy.asarray(search.allowed)),
                slots=slots,
                slot_tokens=slot_tokens,
            )
            self._rows = Staged((self.max_rows,), ROW)
            self._rows.host[:] = _PADDING
            self._choices = pinned.empty((self.max_rows,), CHOICE)
            self._encoder = GpuEncoder(
                model, self._decoder, self.max_num_tokens, self._stream, config.gpu_direct_storage
            )
            sizes = [16, *token_buckets(self.max_rows, fine=True)]
            self._graphs = Graphs(self._stream, sizes, self._enqueue)

    def forward_async(self, step: DecoderStep) -> None:
        with call("decoder forward_async"):
            if len(step.rows):
                self._start(step.rows)
                self._chosen.record(self._stream)
            # Last, and not waited for: it runs while the host prepares the next step.
            if step.sources:
                self._encoder.start(step.sources)
        self._steps.append(step)

    def forward_sync(self) -> StepOutput:
        sources, rows = self._steps.pop()
        with call("decoder forward_sync"):
            self._chosen.synchronize()
            hidden = self._encoder.wanted_states() if sources else []
        return StepOutput(hidden, self._choices[: len(rows)])

    def logits(self, rows: int) -> Floats:
        return np.asarray(self._decoder.logits[:rows].get())

    def memory_bytes(self) -> int:
        return used_memory_bytes()

    def _start(self, rows: Rows) -> None:
        # As plain numbers, since NumPy copies records field by field.
        numbers = self._rows.host.view(np.int32).reshape(self.max_rows, -1)
        numbers[: len(rows)] = rows.view(np.int32).reshape(len(rows), -1)
        numbers[len(rows) : self._graphs.padded(len(rows))] = _PADDING[None].view(np.int32)
        self._graphs.launch(len(rows))

    def _enqueue(self, rows: int) -> None:
        choices = self._decoder.run(self._rows.send(rows))
        pinned.copy(choices.data.ptr, self._choices[:rows], self._stream, up=False)
