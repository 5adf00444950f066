"""The encoderq client. Importing it needs no GPU, model or tokenizer."""

from encoderq.async_client import AsyncClient
from encoderq.client import Client
from encoderq.errors import (
    Cancelled,
    EncoderqError,
    ModelChanged,
    NoDefaultModel,
    NotReplicated,
    QueueFull,
    RequestError,
    RequestLost,
    TimedOut,
)
from encoderq.handle import AsyncHandle, Handle
from encoderq.results import (
    ClassifyResult,
    EmbedResult,
    EmbedSparseResult,
    EmbedTokensResult,
    EncodeResult,
    Entity,
    GenerateResult,
    Label,
    Ranked,
    RerankResult,
    SparseVector,
    TagResult,
    TranscribeResult,
)

__all__ = [
    "AsyncClient",
    "AsyncHandle",
    "Cancelled",
    "ClassifyResult",
    "Client",
    "EmbedResult",
    "EmbedSparseResult",
    "EmbedTokensResult",
    "EncodeResult",
    "EncoderqError",
    "Entity",
    "GenerateResult",
    "Handle",
    "Label",
    "ModelChanged",
    "NoDefaultModel",
    "NotReplicated",
    "QueueFull",
    "Ranked",
    "RequestError",
    "RequestLost",
    "RerankResult",
    "SparseVector",
    "TagResult",
    "TimedOut",
    "TranscribeResult",
]
