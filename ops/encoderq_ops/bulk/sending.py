"""How the bulk commands keep the workers fed."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from time import monotonic
from typing import Any, TypeVar

from encoderq import Client, EncoderqError
from encoderq.connection import RedisTarget
from encoderq.dispatcher import RequestDispatcher
from encoderq.items import Items
from encoderq.transport import finish
from encoderq.transport.blocking import BlockingTransport
from encoderq.window import Piece, Window

Tag = TypeVar("Tag")

#: Nobody is watching, so a run outwaits much. If it does give up, it can be resumed.
PATIENCE_S = 600.0
#: Of the first requests of a run on texts.
LEAST_CHARS = 2048
_FIRST_REPLY_S = 120.0
_MAX_QUEUED = 100_000
_MOST_UNSENT = 64
_REQUEST_S = 0.5


def try_one(
    redis: str, tenant: str, model: str | None, items: Items, options: dict[str, Any]
) -> Any:
    """Run one item, which checks the flags and shows the model, its revision and its shapes."""
    with Client(redis, reconnect_s=RedisTarget(redis).patience_s, tenant=tenant) as client:
        served = client.models()
        if not served:
            raise EncoderqError("no worker is alive; start one with `encoderq worker --model ID`")
        model = model or (served[0] if len(served) == 1 else None)
        if model not in served:
            cause = f"no live worker serves {model!r}" if model else "several models are served"
            raise EncoderqError(f"{cause}; choose among {', '.join(served)} with --model")
        fields = {**options, **items.fields([items.sample()]), "model": model}
        return finish(client._dispatcher.call(items.task, _FIRST_REPLY_S, fields))


def patient_dispatcher(redis: str, tenant: str, model: str) -> RequestDispatcher:
    return RequestDispatcher(
        BlockingTransport(redis), model, _MAX_QUEUED, PATIENCE_S, PATIENCE_S, tenant=tenant
    )


class Pace:
    """Sizes requests to a fraction of a second of work, so that a slow run shows progress."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque()
        self._total = 0

    def note(self, size: int) -> None:
        """Count a request that has been answered."""
        self._recent.append((now := monotonic(), size))
        self._total += size
        while self._recent[0][0] < now - _REQUEST_S:
            self._total -= self._recent.popleft()[1]

    def size(self, least: int, most: int) -> int:
        """That of the next request. It starts at `least`."""
        # Halved, or requests that take too long would never shrink.
        return min(max(self._total // 2, least), most)


def answered(
    window: Window, batches: Iterable[tuple[Tag, Sequence[Any]]], first_open: float = math.inf
) -> Iterator[tuple[Tag, list[Piece]]]:
    """Keep the window full, and give each batch's pieces in turn. An empty one keeps its place.

    At the start only `first_open` requests are open, and with each answer one more.
    """
    sent: deque[tuple[Tag, bool]] = deque()

    def is_full() -> bool:
        return window.is_full or len(window) >= first_open or len(sent) - len(window) > _MOST_UNSENT

    def oldest() -> tuple[Tag, list[Piece]]:
        nonlocal first_open
        tag, was_sent = sent.popleft()
        first_open += was_sent
        return tag, finish(window.take()) if was_sent else []

    for tag, items in batches:
        if items:
            finish(window.put(items))
        sent.append((tag, bool(items)))
        while sent and (is_full() or not sent[0][1]):
            yield oldest()
    while sent:
        yield oldest()


@contextmanager
def in_background(depth: int = 1) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Run calls in turn in another thread, so that results are written while more are fetched.

    After one that raises, no other runs: it might publish what that one has left incomplete.
    """
    running: deque[Future[None]] = deque()

    def after(before: Future[None] | None, call: Callable[[], None]) -> None:
        if before:
            before.result()
        call()

    def wait(most: int) -> None:
        while len(running) > most or (running and running[0].done()):
            running.popleft().result()

    def start(call: Callable[[], None]) -> None:
        wait(depth - 1)
        running.append(thread.submit(after, running[-1] if running else None, call))

    with ThreadPoolExecutor(1) as thread:
        yield start
        wait(0)
