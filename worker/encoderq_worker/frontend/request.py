"""A claimed request as the front end knows it: where it came from, and where its reply goes."""

import math
from typing import Any

from msgspec import Struct

from encoderq.keys import Lane
from encoderq_worker.broker.streams import Origin
from encoderq_worker.core.errors import RequestFailure
from encoderq_worker.core.types import DEFAULT_SHARE, Share
from encoderq_worker.engine.request import EngineOutput
from encoderq_worker.tasks.base import TaskParams

_NO_OUTPUT = EngineOutput(0, None, [], {})


class Request(Struct, eq=False):
    """The front end's record of one stream entry, from its claim to its commit.

    The consumer fills it in, `EngineClient` ends it, and from then on only the writer changes it.
    The engine never sees it.
    """

    # From the claim.
    origin: Origin
    model: str
    lane: Lane
    size: int
    enqueued_ms: int
    #: The run id of the Redis that it was claimed from.
    server: bytes = b""
    #: On the monotonic clock.
    claimed_at: float = 0.0
    is_celery: bool = False
    #: Of the queue that it was claimed from.
    share: Share = DEFAULT_SHARE
    #: Names it to the engine.
    key: int = 0
    #: The key under which it was last submitted: its group's.
    group_key: int | None = None

    # From its protocol. An empty id means that none could be read.
    id: str = ""
    reply_to: str | None = None
    #: For a Celery task, its `Envelope`.
    envelope: Any = None
    task: str = ""
    params: TaskParams | None = None
    job: str | None = None
    #: Further (field, value) pairs of the cancels that cover it.
    labels: tuple[tuple[str, str], ...] = ()
    traceparent: str | None = None
    #: On Redis's clock, which has the last word at commit, and on the monotonic clock.
    deadline_ms: float = math.inf
    deadline: float = math.inf

    # How it has ended.
    has_ended: bool = False
    #: Whether it goes back to Redis unanswered: to wait for its `eta`, or in this tenant's queue.
    is_delayed: bool = False
    moves_to: str | None = None
    failure: RequestFailure | None = None
    output: EngineOutput = _NO_OUTPUT
    #: Why the entry is copied to the dead-letter stream, if it is.
    dead_letter: str = ""
    #: Whether its reply waits for free memory in Redis.
    is_paused: bool = False
    #: How many of its Celery events have been sent.
    reported: int = 0

    def end(self, failure: RequestFailure | None) -> None:
        self.has_ended, self.is_delayed, self.failure = True, False, failure
        if failure:
            self.output.parts.clear()

    def delay(self, moves_to: str | None = None) -> None:
        self.has_ended, self.is_delayed, self.moves_to = True, True, moves_to

    @property
    def status(self) -> str:
        """The reply's `status`, once it has ended."""
        return self.failure.status if self.failure else "ok"

    def result(self) -> dict[str, Any]:
        if self.params is None or self.failure:
            raise RuntimeError("only a request that ran to its end has a result")
        return self.params.result(self.output)
