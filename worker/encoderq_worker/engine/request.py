"""What goes into the engine, what comes out of it, and what it keeps in between.

`EngineRequest` and `EngineOutput` are plain data, since they cross between processes.
What is made for every request is a `Struct`, at a fifth of the cost of a dataclass or named tuple.
"""

import math
from collections.abc import Sequence
from enum import Enum
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from encoderq.keys import Lane
from encoderq_worker.core.errors import RequestFailure
from encoderq_worker.core.types import DEFAULT_SHARE, Lookahead, Share, TokenIds

# What a request needs of a batch besides a pooled row for each text. They are bits of a plain int,
# since an IntFlag is slow.
WANTS_HIDDEN, WANTS_HEAD, WANTS_SPLITS = 1, 2, 4


class Stage(Enum):
    """How far a request has got."""

    PREPARING = "preparing"
    WAITING = "waiting"
    ADMITTED = "admitted"
    RUNNING = "running"
    ENDED = "ended"


#: For the key of each request in the engine: its stage, and when it was first launched, or 0.
Progress = dict[int, tuple[Stage, float]]


class Decoding(NamedTuple):
    """How an encoder-decoder generates for a request."""

    max_new_tokens: int | None = None
    #: None leaves it to the load, and True the shape to the back end.
    lookahead: Lookahead | bool | None = None
    #: For speech: the tokens that follow the start token, in place of the first step's choice.
    prompt: Sequence[int] = ()
    #: Whether a language token goes before the prompt, which each sequence picks for itself.
    detects_language: bool = False
    #: A sequence ends at once if the probability of "no speech" is above this.
    no_speech_above: float = math.inf
    #: Whether Whisper's rules for timestamps hold after the prompt.
    has_timestamps: bool = False


class Generated(NamedTuple):
    """What a decoder has written for one sequence."""

    #: Those after the start token, with the prompt.
    ids: list[int]
    steps: int
    #: The sum over the tokens that it chose, apart from that of the language.
    log_probability: float
    #: Of the first step's choice, taken or not. For speech, that is the likeliest language.
    first_probability: float


class EngineRequest(Struct, frozen=True, gc=False):
    """The engine's immutable input. It holds one or more sequences, which it calls texts."""

    #: Names the request to `terminate`, and in its output.
    key: int
    lane: Lane
    #: On the monotonic clock.
    deadline: float
    #: The texts end to end, and each one's number of tokens.
    ids: TokenIds
    lengths: list[int]
    #: The memory to reserve for its output.
    output_bytes: int = 0
    normalize: bool = False
    wants: int = 0
    #: If it wants them: where each sequence's second part starts. See `PackedBatch`.
    splits: Sequence[int] = ()
    #: For each sequence, the item that an error names. Empty if each item is one sequence.
    items: Sequence[int] = ()
    #: For each sequence, if the encoder takes audio.
    audio_features: Sequence[NDArray[Any]] = ()
    decoding: Decoding = Decoding()
    share: Share = DEFAULT_SHARE


class EngineOutput(Struct, frozen=True, gc=False):
    """How a request ended. It has no parts if it has a failure."""

    key: int
    failure: RequestFailure | None
    #: Each sequence's number of tokens.
    lengths: list[int]
    #: By the index of a sequence: the rows of the slice that starts there, or `Generated`.
    parts: dict[int, Any]
    # When it came, was first launched and ended, on the monotonic clock, or 0.
    submitted_at: float = 0.0
    started_at: float = 0.0
    ended_at: float = 0.0

    def in_order(self) -> list[Any]:
        return [self.parts[first] for first in sorted(self.parts)]

    def rows(self, width: int) -> NDArray[Any]:
        if len(self.parts) == 1:
            rows: NDArray[Any] = self.parts[0]
            return rows
        return np.concatenate(self.in_order()) if self.parts else np.empty((0, width), np.float32)


class RequestState:
    """How far the schedulers have got with a request. Only the executor's thread changes it."""

    __slots__ = (
        *("request", "lane", "tenant", "lengths", "offsets", "stage", "scheduled", "finished"),
        *("parts", "submitted_at", "started_at", "prefix"),
    )

    def __init__(self, request: EngineRequest, now: float = 0.0) -> None:
        self.request, self.lane, self.tenant = request, request.lane, request.share.tenant
        self.lengths = lengths = request.lengths
        #: How many tokens all texts start with, if each slice is to compute them only once.
        self.prefix = 0
        #: `offsets[i]` tokens come before text `i`, not counting the prefix in any text.
        self.offsets = [0, lengths[0]] if len(lengths) == 1 else [0, *accumulate(lengths)]
        self.stage = Stage.WAITING
        #: How many texts have been put in batches, and how many have come back.
        self.scheduled = self.finished = 0
        self.parts: dict[int, Any] = {}
        self.submitted_at, self.started_at = now, 0.0

    def share_prefix(self, tokens: int) -> None:
        self.prefix = tokens
        self.offsets = [0, *accumulate(length - tokens for length in self.lengths)]

    def mark_running(self, now: float) -> None:
        if self.stage is not Stage.RUNNING:
            self.started_at, self.stage = now, Stage.RUNNING

    def ids_of(self, text: int) -> TokenIds:
        start = self.offsets[text] + text * self.prefix
        return self.request.ids[start : start + self.lengths[text]]

    def item_of(self, text: int) -> int:
        return self.request.items[text] if self.request.items else text
