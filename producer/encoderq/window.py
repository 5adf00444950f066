"""Runs a task over any number of items: a bounded number of batches at a time, and in order."""

import time
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from encoderq import wire
from encoderq.dispatcher import CHECK_S, OnWait, RequestDispatcher
from encoderq.errors import ModelChanged, RequestError, RequestLost
from encoderq.items import BATCH_CHARS, BadItem, Items
from encoderq.pending import PendingRequest
from encoderq.retries import moment

BATCH_SIZE = 256
WINDOW = Items.window

_FAULTS_OF_THE_SETTINGS = ("invalid_request", "unsupported", "wrong_revision")


class Piece(NamedTuple):
    """The result for `size` items in a row, or the `RequestError` of one."""

    size: int
    outcome: Any


@dataclass(slots=True)
class _Batch:
    first: int
    items: Sequence[Any]
    pending: PendingRequest


class Window:
    """Keeps some batches in flight: `put` until it is full, `take` the oldest, and `close` it.

    Args:
        size: The most requests that are open at once. By default, as many as suit the task.
        fields: Of every request.
        timeout: The longest wait for one reply, or on a full queue.
        on_wait: Is told, every few seconds, why it waits.
        revision: Of the model, which every reply must have. By default that of the first.
    """

    def __init__(
        self,
        dispatcher: RequestDispatcher,
        items: Items,
        size: int | None,
        fields: dict[str, Any],
        timeout: float | None = None,
        on_wait: OnWait = lambda _why: None,
        revision: str | None = None,
    ) -> None:
        if size is not None and size < 1:
            raise ValueError("window must be 1 or more")
        self._dispatcher = dispatcher
        self.items = items
        self._size = size or items.window
        self._fields = {"lane": "bulk", **fields}
        self._timeout = timeout
        self._on_wait = on_wait
        self._open: deque[_Batch] = deque()
        self._items_put = 0
        self._revision = revision

    def __len__(self) -> int:
        return len(self._open)

    @property
    def is_full(self) -> bool:
        return len(self._open) >= self._size

    async def put(self, items: Sequence[Any]) -> None:
        self._open.append(_Batch(self._items_put, items, await self._send(items)))
        self._items_put += len(items)

    async def take(self) -> list[Piece]:
        """Receive the oldest batch. A failure's `index` counts from the first item ever put.

        Raises:
            RequestError: No item is at fault, so the rest would fail too.
        """
        oldest = self._open[0]
        pieces: list[Piece] = []
        # What is left of the batch: failures, and spans to send again. The next one is the last.
        left: list[range | RequestError] = []
        span = range(len(oldest.items))
        while True:
            try:
                result = await self._receive(oldest, oldest.items[span.start : span.stop])
                pieces.append(Piece(len(span), result))
            except RequestError as error:
                left += reversed(await self._narrow(oldest, span, error))
            while left and isinstance(left[-1], RequestError):
                pieces.append(Piece(1, left.pop()))
            if not left or not isinstance(following := left.pop(), range):
                self._open.popleft()
                return pieces
            span = following
            oldest.pending = await self._send(oldest.items[span.start : span.stop])

    def close(self) -> None:
        self._dispatcher.abandon([batch.pending for batch in self._open])
        self._open.clear()

    async def _send(self, items: Sequence[Any]) -> PendingRequest:
        task, give_up = self.items.task, moment(self._timeout)
        try:
            fields = {**self._fields, **self.items.fields(items)}
        except BadItem as bad:  # it fails in its turn, as if a worker had refused it
            error = {"code": "invalid_request", "message": str(bad), "index": 0}
            refused = PendingRequest("", task, "", "")
            refused.reply = {"status": "error", "error": error}
            return refused
        return await self._dispatcher.send(task, fields, give_up, self._on_wait)

    async def _receive(self, batch: _Batch, items: Sequence[Any]) -> Any:
        give_up = moment(self._timeout)
        while True:
            try:
                until = min(give_up, moment(CHECK_S))
                result = await self._dispatcher.receive(batch.pending, until)
                break
            except TimeoutError as error:
                if time.monotonic() >= give_up:
                    raise
                self._on_wait(str(error))
                await self._dispatcher.wait_for_redis(give_up)
            except RequestLost as error:
                if time.monotonic() >= give_up:
                    raise TimeoutError(str(error)) from None
                batch.pending = await self._send(items)
                await self._send_lost_ones_again()
        self._revision = self._revision or result.revision
        if result.revision != self._revision:
            raise ModelChanged(
                f"{result.model} was revision {self._revision} and is now {result.revision}, "
                "whose results cannot be compared with those so far"
            )
        return result

    async def _send_lost_ones_again(self) -> None:
        for batch in list(self._open)[1:]:
            if batch.pending.reply is None and await self._dispatcher.is_lost(batch.pending):
                batch.pending = await self._send(batch.items)

    async def _narrow(
        self, batch: _Batch, span: range, error: RequestError
    ) -> list[range | RequestError]:
        """The span in parts: around the item at fault if that is known, and else in halves."""
        may_be_settings = error.index is None and error.code in _FAULTS_OF_THE_SETTINGS
        if may_be_settings and self.items.errors_name_the_item:
            raise error
        if error.index is None and len(span) > 1:
            return [span[: len(span) // 2], span[len(span) // 2 :]]
        if error.code not in ("invalid_request", "too_large") or error.index is None:
            # This raises if the worker fails on anything, which is no reason to blame every item.
            batch.pending = await self._send(sample := [self.items.sample()])
            await self._receive(batch, sample)
        at = error.index or 0
        failure = RequestError(
            self.items.without_index(error.message, at), error.code, batch.first + span[at]
        )
        parts: list[range | RequestError] = [span[:at], failure, span[at + 1 :]]
        return [part for part in parts if part]


Vector = NDArray[Any]


async def take_all(
    window: Window, items: Iterable[Any] | AsyncIterable[Any], batch_size: int
) -> AsyncGenerator[list[Piece], None]:
    if batch_size < 1:
        raise ValueError("batch_size must be 1 or more")
    kind = window.items
    wire.refuse_table(items, kind.field)
    with closing(window):
        async for batch in _batches(kind, items, batch_size):
            await window.put(batch)
            if window.is_full:
                yield await window.take()
        while window:
            yield await window.take()


def values_of(items: Items, taken: list[Piece], return_errors: bool) -> Iterator[Any]:
    for size, outcome in taken:
        if not isinstance(outcome, RequestError):
            yield from items.values(outcome, size)
        elif return_errors:
            yield outcome
        else:
            raise outcome


async def _batches(
    kind: Items, items: Iterable[Any] | AsyncIterable[Any], most: int
) -> AsyncIterator[list[Any]]:
    batch, chars = list[Any](), 0
    async for item in items if isinstance(items, AsyncIterable) else _each(items):
        if batch and not kind.may_share(batch[0], item):
            yield batch
            batch, chars = [], 0
        batch.append(item)
        chars += kind.size(item)
        if len(batch) == most or chars >= BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


async def _each(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in [items] if isinstance(items, str | bytes) else items:
        yield item.as_py() if hasattr(item, "as_py") else item  # pyarrow's scalars
