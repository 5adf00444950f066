"""What `Client` and `AsyncClient` share: their settings, and a coroutine for each task."""

from collections.abc import Iterable, Sequence
from io import IOBase
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from encoderq import results, wire
from encoderq.dispatcher import RequestDispatcher
from encoderq.redis_url import default_url
from encoderq.transport import T, Transport

Texts = str | Iterable[str]
Overflow = Literal["truncate", "error"]
Scores = Literal["model", "raw", "unit"]
NumpyType = type[np.generic] | np.dtype[Any]
VectorType = Literal["float32", "float16", "int8", "ubinary"] | NumpyType
Lookahead = bool | Sequence[int]


class BaseClient:
    def __init__(
        self,
        url: str | None = None,
        *,
        model: str | None = None,
        max_queued: int = 100_000,
        queue_timeout_s: float | None = 60.0,
        reconnect_s: float = 15.0,
        wait_replicas: int = 0,
        tenant: str | None = None,
    ) -> None:
        """Make a client, which connects at its first call. It can be pickled, by its settings.

        Args:
            url: Of Redis. By default `ENCODERQ_REDIS`, or else `redis://localhost:6379/0`.
            model: Where requests go unless they name a model: a served name, or what a worker's
                `--model` was given. It may be left out while only one is served; the client then
                keeps to that one, so that its vectors stay comparable.
            max_queued: A request is not sent while its tenant has this many in its model's lane.
            queue_timeout_s: How long to wait on a full queue before raising `QueueFull`. `None` is
                forever.
            reconnect_s: How long Redis may be away before redis-py's `ConnectionError` is raised.
            wait_replicas: A request or cancel counts as sent only once this many replicas have it,
                so that it survives a failover.
            tenant: Whose queues and share of the workers its requests use. By default `default`.
        """
        transport = self._open(url or default_url())
        self._dispatcher = RequestDispatcher(
            transport, model, max_queued, queue_timeout_s, reconnect_s, wait_replicas, tenant=tenant
        )

    def _open(self, url: str) -> Transport:
        raise NotImplementedError


async def _call(task: str, _result: type[T], arguments: dict[str, Any]) -> T:
    """Send a task method's `locals()`, which must be only its arguments, and await the result."""
    fields = dict(arguments)
    client, timeout, options = map(fields.pop, ("self", "timeout", "options"))
    result: T = await client._dispatcher.call(task, timeout, fields | options)
    return result


async def embed(
    self: BaseClient,
    /,
    texts: Texts,
    *,
    prompt_name: str | None = None,
    prompt: str | None = None,
    normalize: bool | None = None,
    dimensions: int | None = None,
    dtype: VectorType | None = None,
    overflow: Overflow | Literal["chunk"] | None = None,
    timeout: float | None = None,
    **options: Any,
) -> results.EmbedResult:
    """One vector for each text. `options` are those of `submit`.

    If `timeout` seconds pass first, the request is cancelled and `TimeoutError` is raised.
    """
    return await _call("embed", results.EmbedResult, locals())


async def embed_chunks(
    self: BaseClient,
    /,
    texts: Texts,
    *,
    max_tokens: int | None = None,
    overlap: int | None = None,
    prompt_name: str | None = None,
    prompt: str | None = None,
    normalize: bool | None = None,
    dimensions: int | None = None,
    dtype: VectorType | None = None,
    timeout: float | None = None,
    **options: Any,
) -> results.EmbedChunksResult:
    """Cut each text into chunks of at most `max_tokens`, and embed each. See `embed`."""
    return await _call("embed_chunks", results.EmbedChunksResult, locals())


async def tokenize(
    self: BaseClient,
    /,
    texts: Texts,
    *,
    prompt_name: str | None = None,
    prompt: str | None = None,
    timeout: float | None = None,
    **options: Any,
) -> results.TokenizeResult:
    """The ids of each text's tokens. It takes no time of the model's. See `embed`."""
    return await _call("tokenize", results.TokenizeResult, locals())


async def encode(
    self: BaseClient,
    /,
    texts: Texts | None = None,
    *,
    input_ids: Iterable[Sequence[int]] | None = None,
    input_features: ArrayLike | None = None,
    dtype: Literal["float32", "float16"] | NumpyType | None = None,
    overflow: Overflow | None = None,
    timeout: float | None = None,
    **options: Any,
) -> results.EncodeResult:
    """The last hidden state of every token, of `texts`, `input_ids` or `input_features`."""
    if input_features is not None:
        options["input_features"] = wire.tensor(np.asarray(input_features, np.float32))
    return await _call("encode", results.EncodeResult, locals())


async def rerank(
    self: BaseClient,
    /,
    query: str,
    texts: Texts,
    *,
    top_k: int | None = None,
    scores: Scores | None = None,
    overflow: Overflow | Literal["chunk"] | None = None,
    timeout: float | None = None,
    **options: Any,
) -> results.RerankResult:
    """Put `texts` in the order of how well they answer `query`. See `embed`."""
    return await _call("rerank", results.RerankResult, locals())


async def classify(
    self: BaseClient,
    /,
    texts: str | Iterable[str | Sequence[str]],
    *,
    top_k: int | None = None,
    scores: Scores | None = None,
    overflow: Overflow | None = None,
    timeout: float | None = None,
    **options: Any,
) -> results.ClassifyResult:
    """Labels for each text, or for each pair of texts. See `embed`."""
    return await _call("classify", results.ClassifyResult, locals())


async def tag(
    self: BaseClient,
    /,
    texts: Texts,
    *,
    overflow: Overflow | None = None,
    timeout: float | None = None,
    **options: Any,
) -> results.TagResult:
    """The entities in each text. See `embed`."""
    return await _call("tag", results.TagResult, locals())


async def embed_sparse(
    self: BaseClient,
    /,
    texts: Texts,
    *,
    top_k: int | None = None,
    overflow: Overflow | None = None,
    timeout: float | None = None,
    **options: Any,
) -> results.EmbedSparseResult:
    """Weights over the model's vocabulary, for each text. See `embed`."""
    return await _call("embed_sparse", results.EmbedSparseResult, locals())


async def embed_tokens(
    self: BaseClient,
    /,
    texts: Texts,
    *,
    prompt_name: Literal["query", "document"] | None = None,
    dtype: Literal["float32", "float16"] | NumpyType | None = None,
    overflow: Overflow | None = None,
    timeout: float | None = None,
    **options: Any,
) -> results.EmbedTokensResult:
    """A vector for each token that counts in a document, or in a query. See `embed`."""
    return await _call("embed_tokens", results.EmbedTokensResult, locals())


async def generate(
    self: BaseClient,
    /,
    texts: Texts,
    *,
    max_new_tokens: int | None = None,
    lookahead: Lookahead | None = None,
    overflow: Overflow | None = None,
    timeout: float | None = None,
    **options: Any,
) -> results.GenerateResult:
    """What the model writes for each text, by greedy search. See `embed`."""
    return await _call("generate", results.GenerateResult, locals())


async def transcribe(
    self: BaseClient,
    /,
    audio: bytes | Path,
    *,
    language: str | None = None,
    timestamps: bool | None = None,
    translate: bool | None = None,
    lookahead: Lookahead | None = None,
    timeout: float | None = None,
    **options: Any,
) -> results.TranscribeResult:
    """The speech in an audio file: its bytes, or a `Path` that is read here. See `embed`."""
    if isinstance(audio, IOBase):
        raise TypeError("audio must be bytes or a Path, not an open file; pass file.read()")
    audio = audio.read_bytes() if isinstance(audio, Path) else audio
    return await _call("transcribe", results.TranscribeResult, locals())


async def cancel(self: BaseClient, *ids: str) -> None:
    """Cancel requests by id, whoever sent them. No worker needs to be up."""
    await self._dispatcher.cancel(ids)


async def cancel_job(self: BaseClient, job: str) -> None:
    """Cancel every request sent so far with this `job`. Later ones run as usual."""
    await self._dispatcher.cancel_job(job)


async def models(self: BaseClient) -> list[str]:
    """The names that live workers serve."""
    return await self._dispatcher.models()


async def close(self: BaseClient) -> None:
    """Close the idle connections. A later call opens new ones."""
    await self._dispatcher.close()
