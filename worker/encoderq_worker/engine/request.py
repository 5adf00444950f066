"""A request, on its way from the queue through the executor and back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from encoderq.keys import Lane
from encoderq_worker.core.errors import RequestFailure
from encoderq_worker.core.types import TokenIds

if TYPE_CHECKING:
    from encoderq_worker.models.tokenization.tokenizer import Tokenizer


# What a request needs of a batch besides a pooled row for each text. They are bits of a plain int,
# since an IntFlag is slow.
WANTS_HIDDEN, WANTS_HEAD, WANTS_SPLITS = 1, 2, 4


class Stage(Enum):
    PREPARING = "preparing"
    WAITING = "waiting"
    ADMITTED = "admitted"
    RUNNING = "running"
    ENDED = "ended"


class Origin(NamedTuple):
    """The stream entry that a request was read from."""

    stream: str
    entry_id: str
    #: Of its content, since a Redis that has lost the entry may give its id to another.
    digest: str = ""


@dataclass(slots=True)
class Sequences:
    """What the model runs for some of a request's items. The executor calls each one a text."""

    tokens: list[TokenIds]
    truncated: list[bool]
    #: As in `PackedBatch`, if the request wants them.
    splits: list[int] = field(default_factory=list)
    #: The item that each is a window of. Empty if each item is one sequence.
    items: list[int] = field(default_factory=list)


class TaskParams(ABC):
    """A task's checked fields. `tasks/` has one kind for each task."""

    #: Each is one sequence, unless there is a `tokenize` to make the sequences instead.
    texts: Sequence[str] = ()
    tokenize: "Callable[[Tokenizer], Iterator[Sequences]] | None" = None
    #: What the encoder hears for each sequence, if it takes audio.
    audio_features: list[NDArray[Any]] | None = None
    #: Whether even a few bytes can keep `tokenize` busy for long.
    is_slow = False
    may_truncate: bool
    normalize = False
    wants = 0

    def may_start(self, index: int) -> bool:  # noqa: ARG002
        """For an encoder-decoder: whether a sequence need not wait for earlier ones."""
        return True

    @abstractmethod
    def output_bytes(self, texts: int, tokens: int) -> int: ...

    @abstractmethod
    def result(self, request: "Request") -> dict[str, Any]: ...


@dataclass(slots=True, eq=False)
class Request:
    """Its stages have one owner at a time: intake, a preparer, the executor, then the finisher."""

    # What the protocol read. An empty id means that none could be read.
    origin: Origin
    model: str
    lane: Lane
    size: int
    enqueued_ms: int
    #: The run id of the Redis that it was claimed from.
    server: bytes = b""
    id: str = ""
    task: str = ""
    reply_to: str | None = None
    job: str | None = None
    traceparent: str | None = None
    #: Further (field, value) pairs of the cancels that cover it.
    labels: tuple[tuple[str, str], ...] = ()
    #: What the protocol keeps in order to answer.
    envelope: Any = None
    params: TaskParams | None = None
    #: On Redis's clock, which has the last word at commit.
    deadline_ms: float = math.inf
    #: The same moment on the executor's clock.
    deadline: float = math.inf

    # When it was claimed, submitted, first launched and ended, on the executor's clock, or 0.
    claimed_at: float = 0.0
    prepared_at: float = 0.0
    started_at: float = 0.0
    ended_at: float = 0.0
    #: How many of its Celery events have been sent.
    reported: int = 0

    # What the preparer made.
    tokens: list[TokenIds] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    #: `offsets[i]` tokens come before text `i`.
    offsets: list[int] = field(default_factory=list)
    truncated: list[bool] = field(default_factory=list)
    normalize: bool = False
    wants: int = 0
    #: As in `Sequences`.
    splits: Sequence[int] = ()
    items: Sequence[int] = ()
    output_bytes: int = 0

    # How far the executor has got.
    stage: Stage = Stage.PREPARING
    scheduled: int = 0
    finished: int = 0
    #: Each finished piece's rows, by its first text.
    outputs: dict[int, NDArray[Any]] = field(default_factory=dict)
    failure: RequestFailure | None = None
    #: Why the entry is copied to the dead stream, if it is.
    dead_letter: str = ""
    #: Whether its reply waits for free memory in Redis.
    is_paused: bool = False

    def set_tokens(self, tokens: list[TokenIds], truncated: list[bool]) -> None:
        self.tokens = tokens
        self.truncated = truncated
        self.lengths = list(map(len, tokens))
        self.offsets = [0, *accumulate(self.lengths)]

    def set_sequences(self, parts: list[Sequences]) -> None:
        def joined(name: str) -> list[Any]:
            return list(chain.from_iterable(getattr(part, name) for part in parts))

        self.set_tokens(joined("tokens"), joined("truncated"))
        self.splits, self.items = joined("splits"), joined("items")

    def end(self, failure: RequestFailure | None = None) -> None:
        self.stage = Stage.ENDED
        self.tokens = []
        self.failure = failure
        if failure:
            self.outputs = {}

    @property
    def status(self) -> str:
        """Of a request that has ended."""
        return self.failure.status if self.failure else "ok"

    def result(self) -> dict[str, Any]:
        if self.params is None or self.failure:
            raise RuntimeError("only a request that ran to its end has a result")
        return self.params.result(self)

    def output(self, width: int) -> NDArray[Any]:
        if len(self.outputs) == 1:
            return self.outputs[0]
        slices = [self.outputs[first] for first in sorted(self.outputs)]
        return np.concatenate(slices) if slices else np.empty((0, width), np.float32)
