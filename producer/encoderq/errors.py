"""What a producer can be told instead of a result."""


class EncoderqError(Exception):
    """The base of encoderq's exceptions."""


class Cancelled(EncoderqError):
    """The request was cancelled. This is final."""


class TimedOut(EncoderqError):
    """The request's `allotted_ms` ran out. This is final, unlike the built-in `TimeoutError`."""


class RequestError(EncoderqError):
    """A worker refused the request, or failed on it. This is final.

    Attributes:
        code: One of the protocol's error codes, such as `invalid_request`.
        index: The item at fault, if it was one item.
    """

    def __init__(self, message: str, code: str, index: int | None = None) -> None:
        super().__init__(message, code, index)
        self.message = message
        self.code = code
        self.index = index

    def __str__(self) -> str:
        return f"{self.message} ({self.code})"


class RequestLost(EncoderqError):
    """Redis holds neither the request nor its reply: it lost its data, or the reply expired."""


class NoDefaultModel(EncoderqError):
    """No model was named, and live workers serve none, or more than one."""


class QueueFull(EncoderqError):
    """The queue stayed at the client's bound, or Redis at its memory limit. Nothing was sent."""


class NotReplicated(EncoderqError):
    """Fewer replicas than `wait_replicas` confirmed a write, so a failover could lose it."""


class ModelChanged(EncoderqError):
    """Another revision of the model answered partway through a run of items."""
