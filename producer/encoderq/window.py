"""Embeds a long run of texts: a bounded number of batches at a time, and in order."""

import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from encoderq import wire
from encoderq.dispatcher import CHECK_S, OnWait, RequestDispatcher
from encoderq.errors import ModelChanged, RequestError, RequestLost
from encoderq.pending import PendingRequest
from encoderq.results import EmbedResult
from encoderq.retries import moment
from encoderq.tasks import TASKS

BATCH_SIZE = 256
WINDOW = 16
# A batch of long texts ends early, so that memory and the worker's limits do not depend on them.
BATCH_CHARS = 1 << 18

# The vectors of some texts in a row, or the failure of one.
BatchResult = EmbedResult | RequestError

_TASK = "embed"
_ITEMS = TASKS[_TASK].items
_FAULTS_OF_THE_SETTINGS = ("invalid_request", "unsupported", "wrong_revision")


@dataclass(slots=True)
class _Batch:
    first: int
    texts: list[Any]
    pending: PendingRequest


class Window:
    """Keeps some batches in flight: `put` until it is full, `take` the oldest, and `close` it.

    Args:
        fields: Of every request.
        timeout: The longest wait for one reply, or on a full queue.
        on_wait: Is told, every few seconds, why it waits.
        revision: Of the model, which every reply must have. By default that of the first.
    """

    def __init__(
        self,
        dispatcher: RequestDispatcher,
        size: int,
        fields: dict[str, Any],
        timeout: float | None = None,
        on_wait: OnWait = lambda _why: None,
        revision: str | None = None,
    ) -> None:
        if size < 1:
            raise ValueError("window must be 1 or more")
        self._dispatcher = dispatcher
        self._size = size
        self._fields = {"lane": "bulk", **fields}
        self._timeout = timeout
        self._on_wait = on_wait
        self._open: deque[_Batch] = deque()
        self._texts_put = 0
        self._revision = revision

    def __len__(self) -> int:
        return len(self._open)

    @property
    def is_full(self) -> bool:
        return len(self._open) >= self._size

    async def put(self, texts: list[Any]) -> None:
        self._open.append(_Batch(self._texts_put, texts, await self._send(texts)))
        self._texts_put += len(texts)

    async def take(self) -> list[BatchResult]:
        """Receive the oldest batch. A failure's `index` counts from the first text ever put.

        Raises:
            RequestError: No text is at fault, so the rest would fail too.
        """
        oldest = self._open[0]
        pieces: list[BatchResult] = []
        # What is left of the batch: failures, and spans to send again. The next one is the last.
        left: list[range | RequestError] = []
        span = range(len(oldest.texts))
        while True:
            try:
                pieces.append(await self._receive(oldest, oldest.texts[span.start : span.stop]))
            except RequestError as error:
                left += reversed(await self._narrow(oldest, span, error))
            while left and isinstance(left[-1], RequestError):
                pieces.append(left[-1])
                left.pop()
            if not left or not isinstance(following := left.pop(), range):
                self._open.popleft()
                return pieces
            span = following
            oldest.pending = await self._send(oldest.texts[span.start : span.stop])

    def close(self) -> None:
        self._dispatcher.abandon([batch.pending for batch in self._open])
        self._open.clear()

    async def _send(self, texts: list[Any]) -> PendingRequest:
        fields = {**self._fields, _ITEMS: texts}
        return await self._dispatcher.send(_TASK, fields, moment(self._timeout), self._on_wait)

    async def _receive(self, batch: _Batch, texts: list[Any]) -> EmbedResult:
        give_up = moment(self._timeout)
        while True:
            try:
                until = min(give_up, moment(CHECK_S))
                result: EmbedResult = await self._dispatcher.receive(batch.pending, until)
                break
            except TimeoutError as error:
                if time.monotonic() >= give_up:
                    raise
                self._on_wait(str(error))
                await self._dispatcher.wait_for_redis(give_up)
            except RequestLost as error:
                if time.monotonic() >= give_up:
                    raise TimeoutError(str(error)) from None
                batch.pending = await self._send(texts)
                await self._send_lost_ones_again()
        self._revision = self._revision or result.revision
        if result.revision != self._revision:
            raise ModelChanged(
                f"{result.model} was revision {self._revision} and is now {result.revision}, "
                "whose vectors cannot be compared with those so far"
            )
        return result

    async def _send_lost_ones_again(self) -> None:
        for batch in list(self._open)[1:]:
            if await self._dispatcher.is_lost(batch.pending):
                batch.pending = await self._send(batch.texts)

    async def _narrow(
        self, batch: _Batch, span: range, error: RequestError
    ) -> list[range | RequestError]:
        """The span in parts: around the text at fault if that is known, and else in halves."""
        if error.index is None and error.code in _FAULTS_OF_THE_SETTINGS:
            raise error
        if error.index is None and len(span) > 1:
            return [span[: len(span) // 2], span[len(span) // 2 :]]
        if error.code not in ("invalid_request", "too_large") or error.index is None:
            # This raises if the worker fails on anything, which is no reason to blame every text.
            batch.pending = await self._send(["a"])
            await self._receive(batch, ["a"])
        at = error.index or 0
        failure = RequestError(
            _without_index(error.message, at), error.code, batch.first + span[at]
        )
        parts: list[range | RequestError] = [span[:at], failure, span[at + 1 :]]
        return [part for part in parts if part]


def _without_index(message: str, index: int) -> str:
    """A place in some batch means nothing to the caller."""
    return message.replace(f"{_ITEMS}[{index}]", "the text").replace(f"item {index}", "the text")


Vector = NDArray[Any]


async def take_all(
    window: Window, texts: Iterable[Any] | AsyncIterable[Any], batch_size: int
) -> AsyncGenerator[list[BatchResult], None]:
    if batch_size < 1:
        raise ValueError("batch_size must be 1 or more")
    wire.refuse_table(texts, "texts")
    with closing(window):
        batch, chars = [], 0
        async for text in texts if isinstance(texts, AsyncIterable) else _each(texts):
            batch.append(text)
            chars += len(text) if isinstance(text, str | bytes) else 0
            if len(batch) == batch_size or chars >= BATCH_CHARS:
                await window.put(batch)
                batch, chars = [], 0
                if window.is_full:
                    yield await window.take()
        if batch:
            await window.put(batch)
        while window:
            yield await window.take()


def vectors_of(taken: list[BatchResult], return_errors: bool) -> Iterator[Vector | RequestError]:
    for piece in taken:
        if not isinstance(piece, RequestError):
            yield from piece.vectors
        elif return_errors:
            yield piece
        else:
            raise piece


async def _each(texts: Iterable[Any]) -> AsyncIterator[Any]:
    for text in [texts] if isinstance(texts, str | bytes) else texts:
        yield text.as_py() if hasattr(text, "as_py") else text  # pyarrow's scalars
