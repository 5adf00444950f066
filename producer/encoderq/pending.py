"""What a producer knows of its open requests."""

import math
import os
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary


@dataclass
class PendingRequest:
    """What a producer knows of one request."""

    id: str
    task: str
    model: str
    stream: str
    entry: bytes = b""
    #: Whether an attempt to send it went unanswered, and so may still be on its way.
    was_repeated: bool = False
    #: The transport's count when Redis was last known to hold it.
    interruptions: int = 0
    deadline: float = math.inf
    reply: dict[str, Any] | None = None


class OpenRequests:
    """The requests whose handles callers hold in this process, oldest first. A copy is empty."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._pending = WeakValueDictionary[str, PendingRequest]()
        #: On the monotonic clock: when their replies may next be looked for, and until when a
        #: wait keeps doing so since Redis was full.
        self.look_at = self.keep_looking_until = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def add(self, pending: PendingRequest) -> None:
        self._ours()[pending.id] = pending

    def unanswered(self) -> list[PendingRequest]:
        requests = [reference() for reference in self._ours().valuerefs()]
        return [pending for pending in requests if pending and pending.reply is None]

    def _ours(self) -> "WeakValueDictionary[str, PendingRequest]":
        if self._pid != os.getpid():  # the replies to those are the parent's to read
            self._pid, self._pending = os.getpid(), WeakValueDictionary()
        return self._pending
