"""An encoder-decoder on the CPU, in FP32, by the kernels' NumPy twins."""

from itertools import accumulate

import numpy as np
import psutil

from encoderq_kernels import decoder_twins
from encoderq_kernels.twins import Floats
from encoderq_worker.backends.decoder.base import (
    DecoderBackend,
    Source,
    Step,
    StepOutput,
    lookahead_for,
    places_of,
)
from encoderq_worker.backends.decoder.passes import DecoderPass, EncoderPass, slot_values
from encoderq_worker.backends.decoder.threaded import ThreadedTwins
from encoderq_worker.config import WorkerConfig
from encoderq_worker.models.stacks import Search, Stacks

_MOST_SLOTS = 32
_CACHE_BYTES = 1 << 30


class CpuDecoder(DecoderBackend):
    """The work is done in `forward_sync`: there is nothing for another thread to overlap with."""

    name = "cpu"
    device = "CPU"
    precision = "fp32"
    # A product of a few rows costs three times that of one, which is about what lookahead saves.
    lookahead_batch_size = 0
    steps_live_alone = True

    def __init__(
        self, model: Stacks, search: Search, slot_tokens: int, config: WorkerConfig
    ) -> None:
        fitting = _CACHE_BYTES // (4 * slot_values(model, search, slot_tokens))
        self.search, self.lookahead = search, lookahead_for(model)
        self.max_batch_size = config.decoder_slots or min(max(fitting, 1), _MOST_SLOTS)
        self.max_num_tokens = config.max_num_tokens or slot_tokens
        self.max_rows = self.max_batch_size + decoder_twins.MAX_FED
        self._hearing = model.hearing
        self._slot_tokens = slot_tokens
        common = (ThreadedTwins(lambda: self.give_way()), model, np.empty, np.float32)  # noqa: PLW0108
        self._encoder = EncoderPass(*common, self.max_num_tokens)
        self._decoder = DecoderPass(
            *common,
            self.max_rows,
            search=search,
            slots=self.max_batch_size,
            slot_tokens=slot_tokens,
        )
        self._steps: list[Step] = []

    def forward_async(self, step: Step) -> None:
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

    def _encode(self, sources: list[Source]) -> list[Floats]:
        for number, (_, sound, _) in enumerate(sources):
            if self._hearing and sound is not None and sound.ndim == 1:
                decoder_twins.log_mel(sound, self._hearing.filters, self._encoder.features[number])
            elif sound is not None:
                self._encoder.features[number] = sound
        ids = np.concatenate([source.ids for source in sources])
        offsets = np.array([0, *accumulate(len(source.ids) for source in sources)], np.int32)
        places = places_of(sources, self._slot_tokens)
        hidden = self._encoder.run(ids, offsets, places, self._decoder.memory)
        parts = zip(sources, np.split(hidden, offsets[1:-1]), strict=True)
        return [states.copy() for source, states in parts if source.slot is None]
