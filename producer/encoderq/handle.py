"""One request, from its producer's side."""

import math
import time
from contextlib import suppress
from numbers import Real
from typing import Any, Generic, TypeVar

import msgpack
import redis

from encoderq import cancels, keys
from encoderq.connection import OUTAGES, ride_out
from encoderq.errors import TimedOut
from encoderq.presence import served_models
from encoderq.results import read_reply

Result = TypeVar("Result")

_LONGEST_BLOCK_S = 2.0
_FULL_REDIS_POLL_S = 0.01


class Handle(Generic[Result]):
    """A request that Redis has accepted. `Client.submit` makes these."""

    def __init__(
        self, connection: Any, request: dict[str, Any], model: str, reconnect_s: float
    ) -> None:
        self.id: str = request["id"]
        self._redis = connection
        self._task = request["task"]
        self._model = model
        self._reconnect_s = reconnect_s
        self._key = keys.REPLIES + self.id
        self._reply: dict[str, Any] | None = None
        # This starts after Redis's own count did, so when it ends no `ok` can be written any more.
        allotted_ms = request.get("allotted_ms")
        is_valid = isinstance(allotted_ms, Real) and float(allotted_ms) > 0
        self._deadline = time.monotonic() + (
            request["allotted_ms"] / 1000 if is_valid else math.inf
        )

    def get(self, timeout: float | None = None) -> Result:
        """Wait for the result, for `timeout` seconds at most. Later calls give the same outcome.

        Raises:
            Cancelled, TimedOut, RequestError: The request has ended without a result.
            TimeoutError: The wait is over, but the request lives on.
        """
        if self._reply is None:
            self._reply = self._wait(time.monotonic() + (math.inf if timeout is None else timeout))
        result: Result = read_reply(self._task, self._reply)
        return result

    def cancel(self) -> None:
        """Cancel the request, unless it has ended. `get` tells which came first."""
        if self._reply is None:
            ride_out(lambda: cancels.store(self._redis, "id", [self.id]), self._reconnect_s)

    def _wait(self, give_up: float) -> dict[str, Any]:
        until = min(give_up, self._deadline)
        while True:
            is_last = time.monotonic() >= until
            patience = min(self._reconnect_s, give_up - time.monotonic())
            try:
                packed = ride_out(lambda: self._read(until - time.monotonic()), patience)
            except OUTAGES as error:
                if patience < self._reconnect_s:
                    raise TimeoutError(f"no reply yet, and Redis is away: {error}") from error
                raise
            if packed is not None:
                # Only now, so that a lost connection cannot lose the reply. Both keys also expire.
                with suppress(*OUTAGES):
                    self._redis.delete(self._key, keys.sent(self.id))
                return dict(msgpack.unpackb(packed))
            if self._reply is not None:
                return self._reply  # another thread's `get` took it
            if is_last and until == self._deadline:
                raise TimedOut(f"the request's allotted time ran out{self._hint()}")
            if is_last:
                raise TimeoutError(f"request {self.id} has no reply yet{self._hint()}")

    def _read(self, seconds: float) -> Any:
        if seconds > 0:
            try:
                return self._block(min(seconds, _LONGEST_BLOCK_S))
            except redis.OutOfMemoryError:
                time.sleep(_FULL_REDIS_POLL_S)
        return self._redis.lindex(self._key, 0)

    def _block(self, seconds: float) -> Any:
        """The timer is ours, since an idle Redis looks at its own only ten times a second."""
        pool = self._redis.connection_pool
        connection = pool.get_connection()
        is_answered = False
        try:
            connection.send_command(
                "BLMOVE", self._key, self._key, "LEFT", "LEFT", _LONGEST_BLOCK_S
            )
            if not connection.can_read(seconds if seconds < _LONGEST_BLOCK_S else seconds + 1):
                return None
            is_answered = True
            return connection.read_response()
        finally:
            if not is_answered:
                connection.disconnect()
            pool.release(connection)

    def _hint(self) -> str:
        with suppress(*OUTAGES):
            if self._model not in (served := served_models(self._redis)):
                others = f"; served are: {', '.join(served)}" if served else ""
                return f", and no live worker serves {self._model!r}{others}"
        return ""
