"""How a client reaches Redis and lets time pass: by blocking, or on an event loop.

The client's logic is written once, as coroutines over a `Link`. The blocking link never suspends,
so `finish` runs them to their end with no event loop, which is all that `Client` does.
"""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

# Less than the socket's timeout.
LONGEST_BLOCK_S = 2.0


class Link(Protocol):
    """Every command must be safe to repeat."""

    async def ask(self, *command: Any) -> Any:
        """Redis's answer."""

    async def tell(self, *command: Any) -> None:
        """For a command whose answer, or failure, matters to nobody."""

    async def watch(self, key: str, seconds: float) -> bytes | None:
        """The head of a list, which stays there. It may give `None` before `seconds` are over."""

    async def aside(self, work: Callable[[Any], T]) -> T:
        """Call `work` with a blocking redis-py client. It is for what is seldom needed."""

    def leave(self, work: Callable[[Any], object]) -> None:
        """Like `aside`, for tidying up: it is tried once, whatever becomes of the caller."""

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    coroutine.close()
    raise RuntimeError("this needs an event loop: use AsyncClient")
