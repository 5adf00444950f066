"""An encoder-decoder on the CPU, in FP32, by the kernels' NumPy reference ops."""

from itertools import accumulate
from typing import Any

import numpy as np
import psutil

from encoderq_kernels import decoder_reference, reference
from encoderq_kernels.reference import Activation, Floats, Ints
from encoderq_worker.backends.cpu.numpy_encoder import NumpyEncoder, ThreadedOps
from encoderq_worker.backends.seq2seq.base import (
    DecoderBackend,
    DecoderStep,
    EncoderInput,
    StepOutput,
    lookahead_for,
    places_of,
)
from encoderq_worker.backends.seq2seq.passes import AudioPass, DecoderPass, slot_values
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.models.stacks import GenerationConfig, Stacks, map_weights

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
        self._slot_tokens = slot_tokens
        threaded = ThreadedOps(lambda: self.give_way())  # noqa: PLW0108 (it is replaced later)
        self._encoder = NumpyEncoder(model.encoder.in_memory(), threaded)
        ops, loaded = _InPlaceOps(threaded), map_weights(model, np.asarray)
        self._table = loaded.token_embeddings
        self._audio = None
        if loaded.audio_frontend:
            shape = self.max_num_tokens // slot_tokens, slot_tokens
            self._audio = AudioPass(ops, loaded.audio_frontend, np.empty, np.float32, shape)
            self._table, self._filters = (
                model.encoder.embeddings.token_embeddings,
                loaded.audio_frontend.filters,
            )
        self._decoder = DecoderPass(
            ops,
            loaded,
            np.empty,
            np.float32,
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
        x = self._table[np.concatenate([source.ids for source in sources])]
        if self._audio:
            for (_, given, _), features in zip(sources, self._audio.features, strict=False):
                if given is not None and given.ndim == 1:
                    decoder_reference.log_mel(given, self._filters, features)
                else:
                    features[:] = given
            self._audio.add_to(x)
        offsets = np.array([0, *accumulate(len(source.ids) for source in sources)], np.int32)
        hidden = self._encoder.run(x, offsets)
        self._decoder.remember(hidden, places_of(sources, self._slot_tokens))
        parts = zip(sources, np.split(hidden, offsets[1:-1]), strict=True)
        return [states.copy() for source, states in parts if source.slot is None]


class _InPlaceOps:
    """The reference ops under the launchers' signatures, which write into a given array."""

    def __init__(self, threaded: ThreadedOps) -> None:
        self._threaded = threaded

    def __getattr__(self, name: str) -> Any:
        return getattr(decoder_reference, name)

    def norm(self, x: Floats, out: Floats, gain: Floats, bias: Floats | None, eps: float) -> None:
        out[:] = reference.norm(x, gain, bias, eps)

    def gated_activation(
        self, x: Floats, out: Floats, activation: Activation, scale: float
    ) -> None:
        out[:] = reference.gated_activation(x, activation, scale)

    def linear(
        self,
        x: Floats,
        out: Floats,
        *layer: Any,
        accumulate: bool = False,
        places: Ints | None = None,
        few_rows: bool = False,  # noqa: ARG002 (only the GPU's tiles depend on it)
        **options: Any,
    ) -> None:
        y = self._threaded.linear(x, *layer, **options)
        if places is not None:
            out[places[places >= 0]] = y[places >= 0]
        elif accumulate:
            out += y
        else:
            out[:] = y
