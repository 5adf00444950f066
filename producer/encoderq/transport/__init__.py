"""How a client reaches Redis and lets time pass: by blocking, or on an event loop.

The client's logic is written once, as coroutines over a `Transport`. The blocking transport never
suspends, so `finish` runs them to their end with no event loop, which is all that `Client` does.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import redis

from encoderq.connection import RedisTarget
from encoderq.connection_classes import DEADLINE, Command, deadline
from encoderq.retries import moment

T = TypeVar("T")

# A wait notices a failover, or that another thread has read its reply, after this long at most.
LONGEST_BLOCK_S = 1.0
#: Even past the caller's timeout, a command that is on its way gets this long for its answer.
GRACE_S = 0.5
_TIDYING_S = 1.0


class Transport(ABC):
    """Carries commands, which must be safe to repeat. A copy has connections of its own."""

    def __init__(self, url: str) -> None:
        self._target = RedisTarget(url)
        self._redis = self._target.client()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._target.url,)

    @property
    def interruptions(self) -> int:
        """A count that rises whenever Redis may have lost its latest writes."""
        return self._target.primary.interruptions

    async def execute(self, *command: Any) -> Any:
        """Redis's answer."""
        return (await self.execute_all([command]))[0]

    @abstractmethod
    async def execute_all(self, commands: list[Command]) -> list[Any]:
        """The answers to commands that go by one connection, in one round trip."""

    @abstractmethod
    async def send(self, *command: Any) -> None:
        """Send a command whose answer, or failure, matters to nobody."""

    @abstractmethod
    async def watch(self, key: str, seconds: float) -> bytes | None:
        """The head of a list, which stays there. It may give `None` before `seconds` are over."""

    @abstractmethod
    def run_detached(self, work: Callable[[Any], object]) -> None:
        """Call `work` with a redis-py client, briefly, whatever becomes of the caller."""

    async def until(self, give_up: float, attempt: Awaitable[T]) -> T:
        """Await a call. If Redis is silent until `give_up`, raise its `TimeoutError`."""
        earlier = DEADLINE.get()
        DEADLINE.set(give_up)
        try:
            return await attempt
        except redis.TimeoutError:
            self._close_idle()  # the others may be as silent
            raise
        finally:
            DEADLINE.set(earlier)

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def _close_idle(self) -> None: ...

    def _tidy(self, work: Callable[[Any], object]) -> None:
        with suppress(redis.RedisError), deadline(moment(_TIDYING_S)):
            work(self._redis)

    def _close_pools(self) -> None:
        """Close the pools' idle connections, which is safe beside other threads."""
        self._redis.connection_pool.disconnect(inuse_connections=False)
        if sentinels := self._target.primary.sentinels:
            sentinels.close()


def checked(answers: list[Any]) -> list[Any]:
    """Raises the first that is an error."""
    for answer in answers:
        if isinstance(answer, redis.RedisError):
            raise answer
    return answers


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    coroutine.close()
    raise RuntimeError("this needs an event loop: use AsyncClient")
