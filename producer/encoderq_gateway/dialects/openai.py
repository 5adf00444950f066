"""OpenAI's API, with vLLM's additions to it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from starlette.responses import PlainTextResponse, Response
from typing_extensions import NotRequired, TypedDict

from encoderq import Segment, subtitles, wire
from encoderq_gateway.call import Call, check_token_limit
from encoderq_gateway.catalog import Model
from encoderq_gateway.dialects import Count, VectorOrBase64, base64_rows, prompt_for
from encoderq_gateway.errors import HttpError, invalid, unsupported
from encoderq_gateway.operation import Dialect

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class OpenAiErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str
    index: int | None


class OpenAiError(TypedDict):
    error: OpenAiErrorDetail


def _error(failure: HttpError) -> OpenAiError:
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": failure.message,
            "type": _TYPES.get(failure.status, kind),
            "param": "model" if failure.code == "model_not_found" else None,
            "code": failure.code,
            "index": failure.index,
        }
    }


dialect = Dialect("OpenAI", _error)


class EmbeddingsRequest(Struct):
    input: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    input_type: (
        Literal["query", "document", "passage", "search_query", "search_document"] | None
    ) = None
    prompt_name: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["right", "left"] | None = None
    truncate: bool | None = None
    normalize: bool | None = None
    priority: int | None = None
    # Other servers take other values of these, which would change the vectors.
    output_dtype: Literal["float"] | None = None
    embedding_type: Literal["float"] | None = None
    use_activation: Literal[True] | None = None
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"
    add_special_tokens: Literal[True] = True


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: VectorOrBase64


class Usage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Embeddings(TypedDict):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: Usage


@dialect.route("POST", "/v1/embeddings")
async def embeddings(call: Call, body: EmbeddingsRequest) -> Embeddings:
    """A vector for each text."""
    if isinstance(body.input, list) and set(map(type, body.input)) != {str}:
        index = [type(item) is str for item in body.input].index(False)
        raise invalid(
            f"input[{index}] is not text. Token ids are refused, since they are another "
            "tokenizer's; give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False",
            index,
        )
    model = await call.model(body.model, "embed")
    prompt = {"prompt_name": body.prompt_name} if body.prompt_name else None
    may_truncate = True if body.truncate_prompt_tokens else body.truncate
    call.items_name = "input"
    reply = await call.run(
        "embed",
        model,
        body.priority,
        texts=body.input,
        dimensions=body.dimensions,
        normalize=body.normalize,
        overflow=call.overflow(may_truncate, body.truncation_side == "left"),
        **prompt or prompt_for(body.input_type, model.about),
    )
    tensor, tokens = reply["result"]["vectors"], reply["result"]["tokens"]
    check_token_limit(tokens, body.truncate_prompt_tokens, "truncate_prompt_tokens")
    rows = base64_rows(tensor) if body.encoding_format == "base64" else wire.array(tensor)
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": n, "embedding": x} for n, x in enumerate(rows)],
        "model": model.name,
        "usage": {"prompt_tokens": sum(tokens), "total_tokens": sum(tokens)},
    }


_RESPONSE_FORMATS = ("json", "text", "verbose_json", "srt", "vtt")


class TranslationRequest(Struct):
    file: Annotated[bytes, Meta(extra_json_schema={"format": "binary"})]
    model: str | None = None
    #: OpenAI's translations have no such field, and detect it.
    language: str | None = None
    response_format: str = "json"
    prompt: str = ""
    temperature: float = 0


class TranscriptionRequest(TranslationRequest):
    stream: bool = False
    granularity: str = field(default="segment", name="timestamp_granularities[]")


class TimedText(TypedDict):
    id: int
    start: float
    end: float
    text: str


class Transcription(TypedDict):
    """All but `text` are for `verbose_json`."""

    text: str
    task: NotRequired[str]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[TimedText]]


@dialect.route("POST", "/v1/audio/transcriptions", is_form=True, answer=Transcription)
async def transcriptions(call: Call, body: TranscriptionRequest) -> Transcription | Response:
    """The speech in an audio file."""
    if body.stream:
        raise unsupported("stream is not supported: the answer comes whole")
    if body.granularity != "segment":
        raise unsupported("timestamp_granularities must be segment, since words have no times")
    return await _transcribe(call, body, "transcribe")


@dialect.route("POST", "/v1/audio/translations", is_form=True, answer=Transcription)
async def translations(call: Call, body: TranslationRequest) -> Transcription | Response:
    """The speech in an audio file, in English."""
    return await _transcribe(call, body, "translate")


async def _transcribe(call: Call, body: TranslationRequest, task: str) -> Transcription | Response:
    if body.response_format not in _RESPONSE_FORMATS:
        raise unsupported(f"response_format must be one of {', '.join(_RESPONSE_FORMATS)}")
    for name in ("prompt", "temperature"):
        if getattr(body, name):
            raise unsupported(f"{name} is not supported: the whole file is decoded greedily")
    kind, model = body.response_format, await call.model(body.model, "transcribe")
    # Only those that are set, since workers of 0.1 know neither.
    wishes = {"timestamps": kind not in ("json", "text"), "translate": task == "translate"}
    options: dict[str, Any] = {name: True for name in wishes if wishes[name]}
    options["language"] = body.language or None
    result = (await call.run("transcribe", model, audio=body.file, **options))["result"]
    text, segments = result["text"], result.get("segments", [])
    match kind:
        case "json":
            return {"text": text}
        case "text":
            return PlainTextResponse(text + "\n")
        case "srt":
            return PlainTextResponse(subtitles.srt(Segment(**each) for each in segments))
        case "vtt":
            return Response(subtitles.vtt(Segment(**x) for x in segments), media_type="text/vtt")
    return {
        "task": task,
        "language": "en" if task == "translate" else result["language"] or "",
        "duration": result["duration"],
        "text": text,
        "segments": [each | {"id": number} for number, each in enumerate(segments)],
    }


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    encoderq: dict[str, Any]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


@dialect.route("GET", "/v1/models")
async def models(call: Call) -> ModelList:
    """The models that live workers serve, with their tasks and limits."""
    live = await call.gateway.catalog.live(call.give_up)
    return {"object": "list", "data": list(map(_card, live))}


@dialect.route("GET", "/v1/models/{name:path}")
async def model(call: Call) -> ModelCard:
    """One model."""
    return _card(await call.model(call.scope["path_params"]["name"] or "/"))


def _card(model: Model) -> ModelCard:
    name, about = model.name, model.about
    return {"id": name, "object": "model", "created": 0, "owned_by": "encoderq", "encoderq": about}
