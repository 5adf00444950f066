"""One text or window of a request, from the encoder through its context to generation."""

from dataclasses import dataclass, field
from typing import cast

from encoderq_worker.core.types import Lookahead
from encoderq_worker.engine.generation.lookahead import NgramProposer
from encoderq_worker.engine.request import Request, TaskParams


class Decoding(TaskParams):
    """Work for which the decoder runs."""

    #: None leaves it to the load, and True the shape to the back end.
    lookahead: Lookahead | bool | None = None
    max_new_tokens: int | None = None

    def __init__(self) -> None:
        #: For each finished sequence, by its index: what followed the start token, and its steps.
        self.generated: dict[int, tuple[list[int], int]] = {}

    def opening(self, index: int, chosen: int, watched: float) -> list[int]:  # noqa: ARG002
        """The tokens to follow the start token, given the first step's choice."""
        return [chosen]


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    index: int
    #: Those after the start token, as they were when it last left a slot.
    tokens: list[int] = field(default_factory=list)
    steps: int = 0
    slot: int = -1
    proposer: NgramProposer | None = None
    #: It was in a step that failed.
    is_suspect: bool = False

    @property
    def params(self) -> Decoding:
        return cast(Decoding, self.request.params)

    @property
    def length(self) -> int:
        """In the encoder's tokens."""
        return self.request.lengths[self.index]
