"""The one rule for which of Redis's errors pass with time, and how often to try again."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

import redis

T = TypeVar("T")

#: Redis is away, silent, loading its data or not the primary. Our connections raise one of these
#: for every error that passes, also where Redis itself has answered.
OUTAGES = (redis.ConnectionError, redis.TimeoutError)
# These are connection errors too, but waiting does not mend them.
_REFUSALS = (redis.AuthenticationError, redis.exceptions.AuthorizationError)
# What a Redis answers while it is a replica, is busy with a script, lacks the replicas that
# min-replicas-to-write asks for, or cannot write to its disk.
_DEMOTED = ("READONLY", "MASTERDOWN", "UNBLOCKED force unblock")
_UNAVAILABLE = ("BUSY ", "NOREPLICAS", "MISCONF", "LOADING")
# redis-py takes the code off these errors' text, and only its later versions keep it.
_CODES = {"ReadOnlyError": "READONLY", "MasterDownError": "MASTERDOWN"}

#: No setting makes Redis refuse a smaller command for its size.
LARGE_COMMAND_BYTES = 1_000_000
_TRIES_OF_A_LARGE_COMMAND = 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.2


class NotPrimary(redis.ConnectionError):
    """The server is a replica."""


class ClosedOnLargeCommand(redis.ConnectionError):
    """A connection that worked was closed during a large command, which may be the cause."""


class CommandTooLarge(redis.DataError):
    """Redis takes small commands, and keeps closing the connection on this one."""

    def __init__(self) -> None:
        super().__init__(
            "Redis refuses a command of this size (see its proto-max-bulk-len and "
            "client-query-buffer-limit)"
        )


def moment(timeout: float | None) -> float:
    """When a timeout that starts now ends, on the monotonic clock."""
    return math.inf if timeout is None else time.monotonic() + timeout


def is_outage(error: BaseException) -> bool:
    return isinstance(error, OUTAGES) and not isinstance(error, _REFUSALS)


def as_outage(error: redis.ResponseError) -> redis.ConnectionError | None:
    """The connection error that stands for an answer of Redis's, if that will pass."""
    text = str(error).removeprefix("Transaction discarded because of: ")
    code = getattr(error, "status_code", None) or _CODES.get(type(error).__name__)
    answer = (
        text if code in (None, "ERR", "EXECABORT") or text.startswith(code) else f"{code} {text}"
    )
    if answer.startswith(_DEMOTED):
        return NotPrimary(answer)
    if answer.startswith(_UNAVAILABLE):
        return redis.ConnectionError(answer)
    return None


class Retries:
    """Decides, for one command that is safe to repeat, whether and when it is tried again."""

    def __init__(self, patience_s: float = math.inf) -> None:
        self._patience_s = patience_s
        self._give_up: float | None = None
        self._pause_s = _FIRST_PAUSE_S
        self._closings = 0

    def pause_after(self, error: redis.RedisError) -> float:
        """The seconds to wait. It raises an error that will not pass, or has lasted too long."""
        self._closings = self._closings + 1 if isinstance(error, ClosedOnLargeCommand) else 0
        if self._closings == _TRIES_OF_A_LARGE_COMMAND:
            raise CommandTooLarge from error
        now = time.monotonic()
        self._give_up = self._give_up or now + self._patience_s
        if not is_outage(error) or (now >= self._give_up and not self._closings):
            raise error
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        return self._pause_s


def retry_outages(call: Callable[[], T], seconds: float) -> T:
    """Repeat `call`, which must be safe to repeat, through an outage of up to `seconds`."""
    retries = Retries(seconds)
    while True:
        try:
            return call()
        except redis.RedisError as error:
            time.sleep(retries.pause_after(error))
