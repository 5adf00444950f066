"""`AsyncClient`: sends requests by the native protocol, on asyncio."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from contextlib import aclosing
from typing import Any, Literal, overload

from typing_extensions import Self

from encoderq import methods
from encoderq.errors import RequestError
from encoderq.handle import AsyncHandle
from encoderq.items import items_of
from encoderq.keys import Lane
from encoderq.methods import BaseClient
from encoderq.results import (
    ClassifyResult,
    EmbedChunksResult,
    EmbedResult,
    EmbedSparseResult,
    EmbedTokensResult,
    EncodeResult,
    GenerateResult,
    RerankResult,
    TagResult,
    TokenizeResult,
    TranscribeResult,
)
from encoderq.transport import Transport
from encoderq.transport.asynchronous import AsyncTransport
from encoderq.window import BATCH_SIZE, WINDOW, Vector, Window, take_all, values_of

Source = Iterable[str] | AsyncIterable[str]


class AsyncClient(BaseClient):
    """`Client`'s methods, to await. Cancelling the task that awaits a request cancels the request.

    One client may be shared by any number of tasks, and by event loops.
    """

    embed = methods.embed
    embed_chunks = methods.embed_chunks
    tokenize = methods.tokenize
    encode = methods.encode
    rerank = methods.rerank
    classify = methods.classify
    tag = methods.tag
    embed_sparse = methods.embed_sparse
    embed_tokens = methods.embed_tokens
    generate = methods.generate
    transcribe = methods.transcribe
    cancel = methods.cancel
    cancel_job = methods.cancel_job
    models = methods.models
    close = methods.close

    @overload
    async def submit(self, task: Literal["embed"], **fields: Any) -> AsyncHandle[EmbedResult]: ...
    @overload
    async def submit(
        self, task: Literal["embed_chunks"], **fields: Any
    ) -> AsyncHandle[EmbedChunksResult]: ...
    @overload
    async def submit(
        self, task: Literal["tokenize"], **fields: Any
    ) -> AsyncHandle[TokenizeResult]: ...
    @overload
    async def submit(self, task: Literal["encode"], **fields: Any) -> AsyncHandle[EncodeResult]: ...
    @overload
    async def submit(self, task: Literal["rerank"], **fields: Any) -> AsyncHandle[RerankResult]: ...
    @overload
    async def submit(
        self, task: Literal["classify"], **fields: Any
    ) -> AsyncHandle[ClassifyResult]: ...
    @overload
    async def submit(self, task: Literal["tag"], **fields: Any) -> AsyncHandle[TagResult]: ...
    @overload
    async def submit(
        self, task: Literal["embed_sparse"], **fields: Any
    ) -> AsyncHandle[EmbedSparseResult]: ...
    @overload
    async def submit(
        self, task: Literal["embed_tokens"], **fields: Any
    ) -> AsyncHandle[EmbedTokensResult]: ...
    @overload
    async def submit(
        self, task: Literal["generate"], **fields: Any
    ) -> AsyncHandle[GenerateResult]: ...
    @overload
    async def submit(
        self, task: Literal["transcribe"], **fields: Any
    ) -> AsyncHandle[TranscribeResult]: ...
    @overload
    async def submit(self, task: str, **fields: Any) -> AsyncHandle[Any]: ...

    async def submit(
        self, task: str, *, model: str | None = None, lane: Lane = "live", **fields: Any
    ) -> AsyncHandle[Any]:
        """Enqueue a request without waiting for it, as `Client.submit` does."""
        pending = await self._dispatcher.send(task, {"model": model, "lane": lane, **fields})
        return AsyncHandle(self._dispatcher, pending)

    @overload
    def embed_iter(
        self, texts: Source, *, return_errors: Literal[False] = False, **options: Any
    ) -> AsyncGenerator[Vector, None]: ...
    @overload
    def embed_iter(
        self, texts: Source, *, return_errors: bool, **options: Any
    ) -> AsyncGenerator[Vector | RequestError, None]: ...

    def embed_iter(
        self,
        texts: Source,
        *,
        return_errors: bool = False,
        batch_size: int = BATCH_SIZE,
        window: int = WINDOW,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncGenerator[Vector | RequestError, None]:
        """Give vectors as `Client.embed_iter` does, for `async for`. `texts` may be async."""
        return self.map(
            "embed",
            texts,
            return_errors=return_errors,
            batch_size=batch_size,
            window=window,
            timeout=timeout,
            **options,
        )

    async def map(
        self,
        task: str,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        return_errors: bool = False,
        batch_size: int = BATCH_SIZE,
        window: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncGenerator[Any, None]:
        """Give results as `Client.map` does, for `async for`. `items` may be async."""
        kind = items_of(task, options)
        source = take_all(
            Window(self._dispatcher, kind, window, options, timeout), items, batch_size
        )
        async with aclosing(source):
            async for taken in source:
                for value in values_of(kind, taken, return_errors):
                    yield value

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.close()

    def _open(self, url: str) -> Transport:
        return AsyncTransport(url)
