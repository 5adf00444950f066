"""`embed_iter`, for both clients."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import closing
from typing import Any

from numpy.typing import NDArray

from encoderq import wire
from encoderq.errors import RequestError
from encoderq.window import BATCH_CHARS, Piece, Window

Vector = NDArray[Any]


async def pieces(
    window: Window, texts: Iterable[Any] | AsyncIterable[Any], batch_size: int
) -> AsyncGenerator[list[Piece]]:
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


def items(taken: list[Piece], return_errors: bool) -> Iterator[Vector | RequestError]:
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
