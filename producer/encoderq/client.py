"""`Client`: sends requests by the native protocol, and blocks."""

from collections.abc import Callable, Coroutine, Generator, Iterable
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, overload

from typing_extensions import Self

from encoderq import methods
from encoderq.errors import RequestError
from encoderq.handle import Handle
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
from encoderq.transport import T, Transport, finish
from encoderq.transport.blocking import BlockingTransport
from encoderq.window import BATCH_SIZE, WINDOW, Vector, Window, take_all, values_of

P = ParamSpec("P")


def _blocking(
    method: Callable[Concatenate[BaseClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[BaseClient, P], T]:
    @wraps(method)
    def call(self: BaseClient, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return finish(method(self, *arguments, **keywords))

    return call


class Client(BaseClient):
    """A producer. One client may be shared by threads, and used on both sides of a fork."""

    embed = _blocking(methods.embed)
    embed_chunks = _blocking(methods.embed_chunks)
    tokenize = _blocking(methods.tokenize)
    encode = _blocking(methods.encode)
    rerank = _blocking(methods.rerank)
    classify = _blocking(methods.classify)
    tag = _blocking(methods.tag)
    embed_sparse = _blocking(methods.embed_sparse)
    embed_tokens = _blocking(methods.embed_tokens)
    generate = _blocking(methods.generate)
    transcribe = _blocking(methods.transcribe)
    cancel = _blocking(methods.cancel)
    cancel_job = _blocking(methods.cancel_job)
    models = _blocking(methods.models)
    close = _blocking(methods.close)

    @overload
    def submit(self, task: Literal["embed"], **fields: Any) -> Handle[EmbedResult]: ...
    @overload
    def submit(self, task: Literal["embed_chunks"], **fields: Any) -> Handle[EmbedChunksResult]: ...
    @overload
    def submit(self, task: Literal["tokenize"], **fields: Any) -> Handle[TokenizeResult]: ...
    @overload
    def submit(self, task: Literal["encode"], **fields: Any) -> Handle[EncodeResult]: ...
    @overload
    def submit(self, task: Literal["rerank"], **fields: Any) -> Handle[RerankResult]: ...
    @overload
    def submit(self, task: Literal["classify"], **fields: Any) -> Handle[ClassifyResult]: ...
    @overload
    def submit(self, task: Literal["tag"], **fields: Any) -> Handle[TagResult]: ...
    @overload
    def submit(self, task: Literal["embed_sparse"], **fields: Any) -> Handle[EmbedSparseResult]: ...
    @overload
    def submit(self, task: Literal["embed_tokens"], **fields: Any) -> Handle[EmbedTokensResult]: ...
    @overload
    def submit(self, task: Literal["generate"], **fields: Any) -> Handle[GenerateResult]: ...
    @overload
    def submit(self, task: Literal["transcribe"], **fields: Any) -> Handle[TranscribeResult]: ...
    @overload
    def submit(self, task: str, **fields: Any) -> Handle[Any]: ...

    def submit(
        self, task: str, *, model: str | None = None, lane: Lane = "live", **fields: Any
    ) -> Handle[Any]:
        """Enqueue a request without waiting for it.

        Args:
            task: Such as `"embed"`.
            model: Instead of the client's.
            lane: `"live"` work runs before `"bulk"` work.
            **fields: The task's own, and `allotted_ms`, `job`, `revision`, `tenant` and
                `traceparent`.
        """
        pending = finish(self._dispatcher.send(task, {"model": model, "lane": lane, **fields}))
        return Handle(self._dispatcher, pending)

    @overload
    def embed_iter(
        self, texts: Iterable[str], *, return_errors: Literal[False] = False, **options: Any
    ) -> Generator[Vector, None, None]: ...
    @overload
    def embed_iter(
        self, texts: Iterable[str], *, return_errors: bool, **options: Any
    ) -> Generator[Vector | RequestError, None, None]: ...

    def embed_iter(
        self,
        texts: Iterable[str],
        *,
        return_errors: bool = False,
        batch_size: int = BATCH_SIZE,
        window: int = WINDOW,
        timeout: float | None = None,
        **options: Any,
    ) -> Generator[Vector | RequestError, None, None]:
        """One vector for each of any number of texts: `map` for the task `embed`."""
        return self.map(
            "embed",
            texts,
            return_errors=return_errors,
            batch_size=batch_size,
            window=window,
            timeout=timeout,
            **options,
        )

    def map(
        self,
        task: str,
        items: Iterable[Any],
        *,
        return_errors: bool = False,
        batch_size: int = BATCH_SIZE,
        window: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Generator[Any, None, None]:
        """Each item's own part of a task's result, for any number of items, in order.

        It takes the bulk lane. Closing the generator, or an error in it, cancels what it has sent.

        Args:
            task: Such as `"classify"`.
            items: Texts; for `rerank`, pairs of a query and a text, unless `query` is given; for
                `transcribe`, files' bytes or paths. They are read at most `window` batches ahead.
            return_errors: An item that fails gives a `RequestError` in its result's place. By
                default that is raised. Its `index` is the item's place in `items`.
            batch_size: The most items in one request.
            window: The most requests that are open at once: by default 16, or 128 for pairs.
            timeout: The longest wait for one request, in seconds.
            **options: Those of the task's own method.
        """
        kind = items_of(task, options)
        source = take_all(
            Window(self._dispatcher, kind, window, options, timeout), items, batch_size
        )
        try:
            while True:
                yield from values_of(kind, finish(source.asend(None)), return_errors)
        except StopAsyncIteration:
            return
        finally:
            finish(source.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def _open(self, url: str) -> Transport:
        return BlockingTransport(url)
