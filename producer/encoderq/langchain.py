"""LangChain's embeddings and reranker, on encoderq. It needs the `langchain` extra."""

from collections.abc import Sequence
from typing import Any

from langchain_core.callbacks import Callbacks
from langchain_core.documents import BaseDocumentCompressor, Document
from langchain_core.embeddings import Embeddings

from encoderq.async_client import AsyncClient
from encoderq.client import Client
from encoderq.results import RerankResult

__all__ = ["EncoderqEmbeddings", "EncoderqRerank"]

_SETTINGS = ("max_queued", "queue_timeout_s", "reconnect_s", "wait_replicas")
_OF_BATCHES = ("batch_size", "window")


class EncoderqEmbeddings(Embeddings):
    """Embeds queries by the live lane, and any number of documents by the bulk lane in batches.

    Args:
        url: As for `Client`.
        model: As for `Client`.
        query_options: Options of `Client.embed` for queries alone, such as their `prompt`.
        document_options: The same for documents.
        **options: The same for both, such as `dimensions` and `timeout`. Also `Client`'s settings,
            and `embed_iter`'s `batch_size` and `window`, which are for documents.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        model: str | None = None,
        query_options: dict[str, Any] | None = None,
        document_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.client, self.async_client = _clients(url, model, options)
        self._of_documents = options | (document_options or {})
        shared = {name: value for name, value in options.items() if name not in _OF_BATCHES}
        self._of_queries = shared | (query_options or {})

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return [_floats(vector) for vector in self.client.embed_iter(texts, **self._of_documents)]

    def embed_query(self, text: str) -> list[float]:
        return _floats(self.client.embed([text], **self._of_queries).vectors[0])

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        vectors = self.async_client.embed_iter(texts, **self._of_documents)
        return [_floats(vector) async for vector in vectors]

    async def aembed_query(self, text: str) -> list[float]:
        return _floats((await self.async_client.embed([text], **self._of_queries)).vectors[0])


class EncoderqRerank(BaseDocumentCompressor):
    """Gives copies of the most relevant documents, with `relevance_score` in their metadata.

    Args:
        url: As for `Client`.
        model: As for `Client`.
        top_n: How many documents to keep, or None for all.
        **options: Options of `Client.rerank`, and `Client`'s settings. `scores` is by default
            "unit", which is from 0 to 1.
    """

    top_n: int | None = 3
    _client: Client
    _async_client: AsyncClient
    _options: dict[str, Any]

    def __init__(
        self,
        url: str | None = None,
        *,
        model: str | None = None,
        top_n: int | None = 3,
        **options: Any,
    ) -> None:
        super().__init__()
        self.top_n = top_n
        self._client, self._async_client = _clients(url, model, options)
        self._options = {"scores": "unit", **options}

    def compress_documents(
        self,
        documents: Sequence[Document],
        query: str,
        callbacks: Callbacks = None,  # noqa: ARG002
    ) -> list[Document]:
        texts = [document.page_content for document in documents]
        result = self._client.rerank(query, texts, top_k=self.top_n, **self._options)
        return _ranked(documents, result)

    async def acompress_documents(
        self,
        documents: Sequence[Document],
        query: str,
        callbacks: Callbacks = None,  # noqa: ARG002
    ) -> list[Document]:
        texts = [document.page_content for document in documents]
        result = await self._async_client.rerank(query, texts, top_k=self.top_n, **self._options)
        return _ranked(documents, result)


def _clients(
    url: str | None, model: str | None, options: dict[str, Any]
) -> tuple[Client, AsyncClient]:
    """Make both clients, with the settings that this takes out of `options`."""
    settings = {name: options.pop(name) for name in _SETTINGS if name in options}
    return Client(url, model=model, **settings), AsyncClient(url, model=model, **settings)


def _ranked(documents: Sequence[Document], result: RerankResult) -> list[Document]:
    scored = ((documents[each.index], {"relevance_score": each.score}) for each in result.ranking)
    return [x.model_copy(update={"metadata": x.metadata | score}) for x, score in scored]


def _floats(vector: Any) -> list[float]:
    floats: list[float] = vector.astype(float).tolist()
    return floats
