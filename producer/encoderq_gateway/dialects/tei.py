"""The API of Hugging Face's text-embeddings-inference. Its requests need name no model."""

from importlib.metadata import version
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.responses import Response
from typing_extensions import NotRequired, TypedDict

from encoderq import wire
from encoderq.retries import moment
from encoderq_gateway.bodies import convert
from encoderq_gateway.call import Call
from encoderq_gateway.dialects import Count, Matrix, cohere
from encoderq_gateway.errors import HttpError, invalid, unsupported
from encoderq_gateway.operation import Dialect

_ERROR_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy", 504: "Backend"}
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_TASKS = ("embed", "embed_sparse", "classify", "rerank")
_HEALTH_WITHIN_S = 1.0


class TeiError(TypedDict):
    error: str
    error_type: str
    code: str
    index: int | None


def _error(failure: HttpError) -> TeiError:
    kind = _ERROR_TYPES.get(failure.status, "Validation")
    return {
        "error": failure.message,
        "error_type": kind,
        "code": failure.code,
        "index": failure.index,
    }


dialect = Dialect("text-embeddings-inference", _error)


class _Request(Struct, kw_only=True):
    model: str | None = None
    truncate: bool | None = None
    truncation_direction: Literal["Right", "Left", "right", "left"] | None = None

    def overflow(self, call: Call) -> str:
        return call.overflow(self.truncate, self.truncation_direction in ("Left", "left"))


Texts = str | Annotated[list[str], Meta(min_length=1)]


class TeiEmbedRequest(_Request):
    inputs: Texts
    prompt_name: str | None = None
    normalize: bool | None = True
    dimensions: Count | None = None


@dialect.route("POST", "/embed")
async def embed(call: Call, body: TeiEmbedRequest) -> Matrix:
    """A vector for each text, by default of unit length."""
    reply = await call.run(
        "embed",
        await call.model(body.model, "embed"),
        texts=body.inputs,
        prompt_name=body.prompt_name,
        normalize=body.normalize is not False,
        dimensions=body.dimensions,
        overflow=body.overflow(call),
    )
    return wire.array(reply["result"]["vectors"])


class EmbedSparseRequest(_Request):
    inputs: Texts
    prompt_name: str | None = None


class SparseValue(TypedDict):
    index: int
    value: float


@dialect.route("POST", "/embed_sparse")
async def embed_sparse(call: Call, body: EmbedSparseRequest) -> list[list[SparseValue]]:
    """Weights over the model's vocabulary, for each text."""
    model = await call.model(body.model, "embed_sparse")
    fields = {"prompt_name": body.prompt_name, "overflow": body.overflow(call)}
    reply = await call.run("embed_sparse", model, 0, texts=body.inputs, **fields)
    return [
        [{"index": i, "value": x} for i, x in zip(each["indices"], each["values"], strict=True)]
        for each in reply["result"]["vectors"]
    ]


class TeiRerankRequest(_Request):
    query: str
    texts: Annotated[list[str], Meta(min_length=1)]
    raw_scores: bool = False
    return_text: bool = False


class Rank(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


def _either(*kinds: Any) -> Any:
    """An object that the handler converts to one of these types, by the fields that it has."""
    schemas = [{"$ref": f"#/components/schemas/{kind.__name__}"} for kind in kinds]
    return Annotated[
        dict[str, Any], Meta(extra_json_schema={"anyOf": schemas}, extra={"of": kinds})
    ]


@dialect.route(
    "POST",
    "/rerank",
    body=_either(TeiRerankRequest, cohere.RerankRequest),
    answer=list[Rank] | cohere.Reranking,
)
async def rerank(call: Call, body: dict[str, Any]) -> Any:
    """Texts in the order of their scores. With `documents` for `texts`, it is as /v1/rerank."""
    if "documents" in body and "texts" not in body:
        return await cohere.rerank_v1(call, convert(body, cohere.RerankRequest))
    request: TeiRerankRequest = convert(body, TeiRerankRequest)
    reply = await call.run(
        "rerank",
        await call.model(request.model, "rerank"),
        query=request.query,
        texts=request.texts,
        scores="raw" if request.raw_scores else "unit",
        overflow=request.overflow(call),
    )
    ranking = reply["result"]["ranking"]
    if request.return_text:
        return [{**each, "text": request.texts[each["index"]]} for each in ranking]
    return ranking


class PipelineParameters(Struct):
    top_k: Count | None = None
    function_to_apply: str | None = None


class PredictRequest(_Request):
    """`inputs` is a text, a pair of texts, or a list of lists of one or two texts."""

    inputs: str | Annotated[list[str | list[str]], Meta(min_length=1)]
    raw_scores: bool = False
    parameters: PipelineParameters | None = None


class Prediction(TypedDict):
    label: str
    score: float


@dialect.route("POST", "/predict")
async def predict(call: Call, body: PredictRequest) -> list[Prediction | list[Prediction]]:
    """The labels of a text or a pair, or a list of them for each item of a batch."""
    given = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch = isinstance(given[0], list)
    items: list[Any] = given if is_batch else [given]
    for index, item in enumerate(items):
        if not (isinstance(item, list) and len(item) in (1, 2) and set(map(type, item)) == {str}):
            message = 'inputs must be a text, a pair, or a batch such as [["a"], ["b", "c"]]'
            raise invalid(message, index if is_batch else None)
    parameters = body.parameters or PipelineParameters()
    if parameters.function_to_apply not in (None, "none"):
        raise unsupported("function_to_apply can only be none; by default it is the model's own")
    reply = await call.run(
        "classify",
        await call.model(body.model, "classify"),
        texts=[item if len(item) == 2 else item[0] for item in items],
        top_k=parameters.top_k,
        scores="raw" if body.raw_scores or parameters.function_to_apply else "unit",
        overflow=body.overflow(call),
    )
    labels: list[Any] = reply["result"]["labels"]
    # huggingface_hub sends `parameters`, and expects a list for each text even if there is one.
    return labels if is_batch or body.parameters else list(labels[0])


@dialect.route("POST", "/", body=_either(TeiEmbedRequest, PredictRequest, TeiRerankRequest))
async def root(call: Call, body: dict[str, Any]) -> Any:
    """/rerank, /predict, /embed or /embed_sparse: whichever the body and the model suit."""
    if "query" in body:
        return await rerank(call, body)
    if "parameters" not in body and "raw_scores" not in body:
        tasks = (await call.model(convert(body, _Request).model, *_TASKS)).about["tasks"]
        if "embed" in tasks:
            return await embed(call, convert(body, TeiEmbedRequest))
        if "embed_sparse" in tasks:
            return await embed_sparse(call, convert(body, EmbedSparseRequest))
    return await predict(call, convert(body, PredictRequest))


class Info(TypedDict):
    model_id: str
    served_model_name: str
    model_sha: str
    model_dtype: str
    model_type: dict[str, Any]
    max_input_length: int
    max_batch_tokens: int
    max_client_batch_size: int
    max_concurrent_requests: int
    auto_truncate: bool
    tokenization_workers: int
    version: str


@dialect.route("GET", "/info")
async def info(call: Call) -> Info:
    """The default model: the one that embeds, if there is one."""
    config, model = call.gateway.config, await call.model(None, *_TASKS)
    about, labels = model.about, list(enumerate(model.about.get("labels", ())))
    kind: dict[str, Any] = {"embedding": {"pooling": about.get("pooling")}}
    if "embed_sparse" in about["tasks"] and "embed" not in about["tasks"]:
        kind = {"embedding": {"pooling": "splade"}}
    elif "embed" not in about["tasks"]:
        names = {"id2label": {str(n): x for n, x in labels}, "label2id": {x: n for n, x in labels}}
        kind = {"reranker" if "rerank" in about["tasks"] else "classifier": names}
    return {
        "model_id": model.name,
        "served_model_name": model.name,
        "model_sha": about["revision"],
        "model_dtype": _DTYPES.get(precision := about.get("precision") or "", precision),
        "model_type": kind,
        "max_input_length": about["max_tokens"],
        "max_batch_tokens": about["max_tokens"] * about.get("max_texts", 1),
        "max_client_batch_size": about.get("max_texts", 1),
        "max_concurrent_requests": config.max_queued,
        "auto_truncate": config.overflow == "truncate",
        "tokenization_workers": 0,
        "version": version("encoderq"),
    }


@dialect.route("GET", "/health", needs_key=False, answer=None)
async def health(call: Call) -> Response:
    """200 if Redis answers and a worker is alive, and else 503. It needs no key."""
    if not await call.gateway.catalog.live(moment(_HEALTH_WITHIN_S)):
        raise HttpError(503, "unavailable", "no worker is alive")
    return Response()
