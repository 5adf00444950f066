"""Cohere's API, and the forms of its rerank that Jina and vLLM have."""

from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray
from typing_extensions import NotRequired, TypedDict

from encoderq import wire
from encoderq_gateway.call import Call, check_token_limit
from encoderq_gateway.dialects import Count, Matrix, base64_rows, prompt_for
from encoderq_gateway.dialects.openai import Usage
from encoderq_gateway.errors import HttpError, unsupported
from encoderq_gateway.operation import Dialect

EmbeddingType = Literal["float", "base64", "int8", "uint8", "binary", "ubinary"]


class CohereError(TypedDict):
    """Cohere's clients read `message`, and Jina's `detail`."""

    message: str
    detail: str
    code: str
    index: int | None


def _error(failure: HttpError) -> CohereError:
    message = failure.message
    return {"message": message, "detail": message, "code": failure.code, "index": failure.index}


dialect = Dialect("Cohere", _error)


class ContentPart(Struct):
    type: Literal["text"]
    text: str


class Input(Struct):
    content: Annotated[list[ContentPart], Meta(min_length=1, max_length=1)]


class CohereEmbedRequest(Struct):
    model: str | None = None
    texts: list[str] | None = None
    inputs: list[Input] | None = None
    images: list[str] | None = None
    input_type: (
        Literal["search_document", "search_query", "classification", "clustering"] | None
    ) = None
    embedding_types: list[EmbeddingType] | None = None
    output_dimension: Count | None = None
    max_tokens: Count | None = None
    truncate: Literal["END", "NONE", "START"] | None = None
    priority: int | None = None


class CohereMeta(TypedDict):
    api_version: dict[str, str]
    billed_units: dict[str, int]
    tokens: dict[str, int]


class CohereEmbeddings(TypedDict):
    id: str
    response_type: Literal["embeddings_by_type"]
    embeddings: dict[str, Any]
    texts: list[str]
    meta: CohereMeta


@dialect.route("POST", "/v2/embed")
async def embed(call: Call, body: CohereEmbedRequest) -> CohereEmbeddings:
    """A vector for each text, in each of `embedding_types`."""
    if body.images or bool(body.texts) == bool(body.inputs):
        raise unsupported("give one or more texts, as either texts or inputs, and no images")
    texts = body.texts or [each.content[0].text for each in body.inputs or ()]
    model = await call.model(body.model, "embed")
    may_truncate = body.truncate != "NONE" if body.truncate else None
    reply = await call.run(
        "embed",
        model,
        body.priority,
        texts=texts,
        dimensions=body.output_dimension,
        overflow=call.overflow(may_truncate, body.truncate == "START"),
        **prompt_for(body.input_type, model.about),
    )
    tensor, tokens = reply["result"]["vectors"], reply["result"]["tokens"]
    check_token_limit(tokens, body.max_tokens, "max_tokens")
    vectors, kinds = wire.array(tensor), dict.fromkeys(body.embedding_types or ["float"])
    return {
        "id": reply["id"],
        "response_type": "embeddings_by_type",
        "embeddings": {
            kind: base64_rows(tensor) if kind == "base64" else _as(kind, vectors) for kind in kinds
        },
        "texts": texts,
        "meta": _meta(sum(tokens), input_tokens=sum(tokens)),
    }


def _as(kind: str, vectors: NDArray[Any]) -> Matrix:
    """`int8` and `ubinary` are those of the `embed` task. The other two add or take 128."""
    if kind in ("int8", "uint8"):
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return np.rint(vectors / lengths * 127).astype(np.int16) + 128 * (kind == "uint8")
    if kind in ("binary", "ubinary"):
        return np.packbits(vectors > 0, axis=1).astype(np.int16) - 128 * (kind == "binary")
    return vectors


class Document(Struct):
    text: str


class RerankRequest(Struct):
    query: str
    documents: str | list[str | Document]
    model: str | None = None
    top_n: Annotated[int, Meta(ge=0, le=1 << 31)] | None = None
    return_documents: bool | None = None
    rank_fields: list[Literal["text"]] | None = None
    instruction: str | None = None
    max_tokens_per_doc: int | None = None
    max_tokens_per_query: Literal[0] | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["right", "left"] | None = None
    truncation: bool | None = None
    truncate: bool | None = None
    raw_scores: bool | None = None
    priority: int | None = None

    def overflow(self, call: Call) -> str:
        may_truncate = self.truncate if self.truncation is None else self.truncation
        if may_truncate is None and (self.max_tokens_per_doc or self.truncate_prompt_tokens):
            may_truncate = True
        return call.overflow(may_truncate, self.truncation_side == "left")


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, str]]


class Reranking(TypedDict):
    id: str
    model: str
    results: list[RerankResult]
    usage: Usage
    meta: CohereMeta


@dialect.route("POST", "/v2/rerank")
async def rerank_v2(call: Call, body: RerankRequest) -> Reranking:
    """Documents in the order of their relevance to a query, which is from 0 to 1."""
    return await _rerank(call, body, bool(body.return_documents))


@dialect.route("POST", "/v1/rerank")
async def rerank_v1(call: Call, body: RerankRequest) -> Reranking:
    """The same, and by default with each document's text, as Jina and vLLM give it."""
    return await _rerank(call, body, body.return_documents is not False)


async def _rerank(call: Call, body: RerankRequest, with_texts: bool) -> Reranking:
    documents = [body.documents] if isinstance(body.documents, str) else body.documents
    texts = [each if isinstance(each, str) else each.text for each in documents]
    model = await call.model(body.model, "rerank")
    call.items_name = "documents"
    run = partial(
        call.run,
        "rerank",
        model,
        body.priority,
        query=body.query,
        prompt=body.instruction,
        scores="raw" if body.raw_scores else "unit",
        overflow=body.overflow(call),
    )
    reply = await run(texts=texts, top_k=body.top_n or None)
    tokens, results = reply["result"]["tokens"], []
    check_token_limit(tokens, body.truncate_prompt_tokens, "truncate_prompt_tokens")
    if 0 < (most := body.max_tokens_per_doc or 0) < max(tokens, default=0):
        # The counts are those of whole pairs. An empty document shows what the rest of one takes.
        (rest,) = (await run(texts=[""]))["result"]["tokens"]
        check_token_limit([count - rest for count in tokens], most, "max_tokens_per_doc")
    for each in reply["result"]["ranking"]:
        results.append(result := RerankResult(index=each["index"], relevance_score=each["score"]))
        if with_texts:
            result["document"] = {"text": texts[each["index"]]}
    return {
        "id": reply["id"],
        "model": model.name,
        "results": results,
        "usage": {"prompt_tokens": sum(tokens), "total_tokens": sum(tokens)},
        "meta": _meta(sum(tokens), search_units=1),
    }


def _meta(tokens: int, **billed: int) -> CohereMeta:
    return {
        "api_version": {"version": "2"},
        "billed_units": billed,
        "tokens": {"input_tokens": tokens},
    }
