"""An encoder-decoder on the CPU, in FP32, by the kernels' NumPy reference ops."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from encoderq_kernels import decoder_reference
from encoderq_kernels.reference import Floats, Ints
from encoderq_worker.backends.seq2seq.base import (
    DecoderBackend,
    DecoderStep,
    EncoderInput,
    StepOutput,
    lookahead_for,
    places_of,
)
from encoderq_worker.backends.seq2seq.passes import DecoderPass, EncoderPass, slot_values
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.models.stacks import GenerationConfig, Stacks

_MOST_SLOTS = 32
_CACHE_BYTES = 1 << 30


class CpuDecoder(DecoderBackend):
    """The CPU back end. It works in `forward_sync`, since it has nothing to overlap with."""

    name = "cpu"
    device = "CPU"
    precision = "fp32"
    # A product of a few rows costs three times that of one, which is about what lookahead saves.
    lookahead_batch_size = 0
    steps_live_alone = True

    def __init__(
        self, model: Stacks, search: GenerationConfig, slot_tokens: int, config: WorkerConfig
    ) -> None:
        fitting = _CACHE_BYTES // (4 * slot_values(model, search, slot_tokens))
        self.search, self.lookahead = search, lookahead_for(model)
        self.max_batch_size = config.decoder_slots or min(max(fitting, 1), _MOST_SLOTS)
        self.max_num_tokens = config.max_num_tokens or slot_tokens
        self.max_rows = self.max_batch_size + decoder_reference.MAX_FED
        self._hearing = model.audio_frontend
        self._slot_tokens = slot_tokens
        common = (ThreadedReference(lambda: self.give_way()), model, np.empty, np.float32)  # noqa: PLW0108
        self._encoder = EncoderPass(*common, self.max_num_tokens)
        self._decoder = DecoderPass(
            *common,
            self.max_rows,
            search=search,
            slots=self.max_batch_size,
            slot_tokens=slot_tokens,
        )
        self._steps: list[DecoderStep] = []

    def forward_async(self, step: DecoderStep) -> None:
        self._steps.append(step)

    def forward_sync(self) -> StepOutput:
        sources, rows = self._steps.pop()
        # What is not finite is found in the output, and fails its own request.
        with np.errstate(all="ignore"):
            hidden = self._encode(sources) if sources else []
            choices = self._decoder.run(rows) if len(rows) else self._decoder.choices[:0]
        return StepOutput(hidden, choices)

    def logits(self, rows: int) -> Floats:
        return np.array(self._decoder.logits[:rows])

    def memory_bytes(self) -> int:
        return int(psutil.Process().memory_info().rss)

    def _encode(self, sources: list[EncoderInput]) -> list[Floats]:
        for number, (_, audio_features, _) in enumerate(sources):
            if self._hearing and audio_features is not None and audio_features.ndim == 1:
                decoder_reference.log_mel(
                    audio_features, self._hearing.filters, self._encoder.features[number]
                )
            elif audio_features is not None:
                self._encoder.features[number] = audio_features
        ids = np.concatenate([source.ids for source in sources])
        offsets = np.array([0, *accumulate(len(source.ids) for source in sources)], np.int32)
        places = places_of(sources, self._slot_tokens)
        hidden = self._encoder.run(ids, offsets, places, self._decoder.memory)
        parts = zip(sources, np.split(hidden, offsets[1:-1]), strict=True)
        return [states.copy() for source, states in parts if source.slot is None]


# Fewer multiplications than this are done before another thread has woken.
_LEAST_SHARE = 2_000_000


class ThreadedReference:
    """Runs reference ops on our threads. BLAS's own spin: 20 times slower on shared cores."""

    def __init__(self, give_way: Callable[[], None]) -> None:
        """Start the threads. `give_way` is called before each large op, and may wait."""
        self._give_way = give_way
        threadpool_limits(1, "blas")
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        self._cores = usable or os.cpu_count() or 1
        self._threads = ThreadPoolExecutor(self._cores, thread_name_prefix="decoder.cpu")

    def __getattr__(self, name: str) -> Any:
        return getattr(decoder_reference, name)

    def project(
        self, x: Floats, weight: Floats, bias: Floats | None, out: Floats, **options: Any
    ) -> None:
        def columns(part: slice) -> None:
            shift = None if bias is None else bias[part]
            decoder_reference.project(x, weight[part], shift, out[:, part], **options)

        self._share(columns, len(weight), len(x) * weight.size)

    def attend_texts(
        self, offsets: Ints, qkv: Floats, heads: int, bias: Floats | None, out: Floats
    ) -> None:
        inputs, outputs = qkv.reshape(len(qkv), 3, heads, -1), out.reshape(len(out), heads, -1)

        def some_heads(numbers: range, part: slice) -> None:
            for head in numbers[part]:
                own = None if bias is None else bias[head, None]
                rows = inputs[:, :, head].reshape(len(qkv), -1)
                decoder_reference.attend_texts(offsets, rows, 1, own, outputs[:, head])

        # The longest op by far, so large heads go in rounds, between which it can give way.
        work = int(np.square(np.diff(offsets)).sum()) * outputs.shape[2]
        at_once = self._cores if work >= _LEAST_SHARE else heads
        for first in range(0, heads, at_once):
            numbers = range(heads)[first : first + at_once]
            self._share(partial(some_heads, numbers), len(numbers), len(numbers) * work)

    def _share(self, do: Callable[[slice], None], size: int, multiplications: int) -> None:
        def quietly(part: slice) -> None:
            with np.errstate(all="ignore"):
                do(part)

        self._give_way()
        count = min(self._cores, size, multiplications // _LEAST_SHARE)
        if count < 2:
            do(slice(0, size))
        else:
            edges = [size * number // count for number in range(count + 1)]
            list(self._threads.map(quietly, [slice(*pair) for pair in pairwise(edges)]))
