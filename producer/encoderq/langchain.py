"""LangChain's `Embeddings`, on encoderq. It needs the `langchain` extra."""

from typing import Any

from langchain_core.embeddings import Embeddings

from encoderq.async_client import AsyncClient
from encoderq.client import Client

__all__ = ["EncoderqEmbeddings"]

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
        settings = {name: options.pop(name) for name in _SETTINGS if name in options}
        self.client = Client(url, model=model, **settings)
        self.async_client = AsyncClient(url, model=model, **settings)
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


def _floats(vector: Any) -> list[float]:
    floats: list[float] = vector.astype(float).tolist()
    return floats
