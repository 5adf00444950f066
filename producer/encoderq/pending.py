"""What a producer knows of its open requests."""

import math
import os
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary


@dataclass(slots=True, weakref_slot=True)
class Ticket:
    """What a producer knows of one request."""

    id: str
    task: str
    model: str
    stream: str
    entry: bytes = b""
    #: Whether an attempt to send it went unanswered, and so may still be on its way.
    was_repeated: bool = False
    #: The link's count when Redis was last known to hold it.
    interruptions: int = 0
    deadline: float = math.inf
    reply: dict[str, Any] | None = None


class HeldTickets:
    """The tickets that callers hold in this process, oldest first. A copy is empty."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._tickets = WeakValueDictionary[str, Ticket]()
        #: On the monotonic clock: when their replies may next be looked for, and until when a
        #: wait keeps doing so since Redis was full.
        self.look_at = self.keep_looking_until = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def add(self, ticket: Ticket) -> None:
        self._ours()[ticket.id] = ticket

    def unanswered(self) -> list[Ticket]:
        tickets = [reference() for reference in self._ours().valuerefs()]
        return [ticket for ticket in tickets if ticket and ticket.reply is None]

    def _ours(self) -> "WeakValueDictionary[str, Ticket]":
        if self._pid != os.getpid():  # the replies to those are the parent's to read
            self._pid, self._tickets = os.getpid(), WeakValueDictionary()
        return self._tickets
