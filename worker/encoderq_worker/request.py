"""A request, on its way from the queue through the executor and back."""

import math
from dataclasses import dataclass, field
from enum import Enum
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from encoderq.keys import Lane
from encoderq_worker.errors import Fault

TokenIds = NDArray[np.integer[Any]]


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


class Work(Protocol):
    """A task's checked fields. `tasks/` has one kind for each task."""

    #: Texts to tokenise, unless the producer gave `input_ids`.
    texts: list[str]
    input_ids: list[TokenIds] | None
    may_truncate: bool
    normalize: bool
    wants_hidden: bool

    def output_bytes(self, texts: int, tokens: int) -> int: ...

    def result(self, request: "Request") -> dict[str, Any]: ...


@dataclass(slots=True, eq=False)
class Request:
    """Its stages have one owner at a time: intake, a preparer, the executor, then the finisher."""

    # What the door read. An empty id means that none could be read.
    origin: Origin
    model: str
    lane: Lane
    size: int
    enqueued_ms: int
    id: str = ""
    task: str = ""
    reply_to: str | None = None
    job: str | None = None
    traceparent: str | None = None
    #: Further (field, value) pairs of the cancels that cover it.
    labels: tuple[tuple[str, str], ...] = ()
    #: What the door keeps in order to answer.
    context: Any = None
    work: Work | None = None
    #: On Redis's clock, which has the last word at commit.
    deadline_ms: float = math.inf
    #: The same moment on the executor's clock.
    deadline: float = math.inf

    # When it was claimed, first launched and ended, on the executor's clock. 0 is not yet.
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
    wants_hidden: bool = False
    output_bytes: int = 0

    # How far the executor has got.
    stage: Stage = Stage.PREPARING
    scheduled: int = 0
    finished: int = 0
    #: Each finished piece's rows, by its first text.
    outputs: dict[int, NDArray[Any]] = field(default_factory=dict)
    fault: Fault | None = None
    #: Why the entry is copied to the dead stream, if it is.
    set_aside: str = ""

    def set_tokens(self, tokens: list[TokenIds], truncated: list[bool]) -> None:
        self.tokens = tokens
        self.truncated = truncated
        self.lengths = list(map(len, tokens))
        self.offsets = [0, *accumulate(self.lengths)]

    def end(self, fault: Fault | None = None) -> None:
        self.stage = Stage.ENDED
        self.tokens = []
        self.fault = fault
        if fault:
            self.outputs = {}

    @property
    def status(self) -> str:
        """Of a request that has ended."""
        return self.fault.status if self.fault else "ok"

    def result(self) -> dict[str, Any]:
        if self.work is None or self.fault:
            raise RuntimeError("only a request that ran to its end has a result")
        return self.work.result(self)

    def output(self, width: int) -> NDArray[Any]:
        if len(self.outputs) == 1:
            return self.outputs[0]
        pieces = [self.outputs[first] for first in sorted(self.outputs)]
        return np.concatenate(pieces) if pieces else np.empty((0, width), np.float32)
