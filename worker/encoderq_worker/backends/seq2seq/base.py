"""What the generation executor and a back end say to each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from encoderq_kernels.decoder_reference import Rows
from encoderq_worker.core.types import Lookahead, TokenIds
from encoderq_worker.models.stacks import GenerationConfig, Stacks


class EncoderInput(NamedTuple):
    """What the encoder takes for one sequence."""

    #: For audio, the positions of a window.
    ids: TokenIds
    #: For audio: int16 samples, or float32 features, `[frames, mels]`.
    audio_features: NDArray[Any] | None = None
    #: Where its states stay for the decoder. With None they come back instead.
    slot: int | None = None


class DecoderStep(NamedTuple):
    """One step's input. A source's first rows come in a later step than its encoder pass."""

    sources: list[EncoderInput]
    rows: Rows


class StepOutput(NamedTuple):
    #: The states of each source that has no slot.
    hidden: list[NDArray[Any]]
    #: A `CHOICE` for each row.
    choices: NDArray[np.void]


def lookahead_for(model: Stacks) -> Lookahead:
    """The default lookahead: long n-grams for text, which quotes its input; a window for audio."""
    return Lookahead(4, 3, 4) if model.audio_frontend else Lookahead(1, 9, 3)


class DecoderBackend(ABC):
    """Runs an encoder-decoder, one step at a time, since each needs the one before."""

    name: str
    device: str
    precision: str
    search: GenerationConfig
    #: The slots of its caches.
    max_batch_size: int
    #: For the encoder, in one step.
    max_num_tokens: int
    #: For the decoder, in one step.
    max_rows: int
    #: Unless a request gives its own; and the largest batch in which it pays.
    lookahead: Lookahead
    lookahead_batch_size: int
    #: Whether bulk sequences make a step so much longer that live ones should step without them.
    steps_live_alone: bool
    #: Set by the executor. A device with no priorities of its own calls it between a step's ops.
    give_way: Callable[[], None] = staticmethod(lambda: None)

    @abstractmethod
    def forward_async(self, step: DecoderStep) -> None:
        """Start a step, and return at once."""

    @abstractmethod
    def forward_sync(self) -> StepOutput:
        """Wait for the step's output. Its choices last until the next step."""

    @abstractmethod
    def logits(self, rows: int) -> NDArray[Any]:
        """The logits of the last step's first rows."""

    @abstractmethod
    def memory_bytes(self) -> int:
        """Memory in use on the device."""


def places_of(sources: list[EncoderInput], slot_tokens: int) -> NDArray[np.int32]:
    """The place of each of the sources' tokens among those of all slots, or a negative number."""
    lengths = [len(source.ids) for source in sources]
    firsts = [slot_tokens * (-1 if each.slot is None else each.slot) for each in sources]
    shifts = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths)
    return np.asarray(shifts + np.arange(len(shifts)), np.int32)
