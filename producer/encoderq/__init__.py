"""The encoderq client. Importing it needs no GPU, model or tokenizer."""

from encoderq.client import Client
from encoderq.errors import (
    Cancelled,
    EncoderqError,
    NoDefaultModel,
    QueueFull,
    RequestError,
    TimedOut,
)
from encoderq.handle import Handle
from encoderq.results import EmbedResult, EncodeResult

__all__ = [
    "Cancelled",
    "Client",
    "EmbedResult",
    "EncodeResult",
    "EncoderqError",
    "Handle",
    "NoDefaultModel",
    "QueueFull",
    "RequestError",
    "TimedOut",
]
