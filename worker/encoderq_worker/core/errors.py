"""What can go wrong in a worker, by who has to act on it."""

from collections.abc import Iterable
from typing import Any, TypeVar

Choice = TypeVar("Choice", bound=str)


class StartupError(Exception):
    """The worker cannot start. The message is for the operator, and names the way out."""


class ModelError(StartupError):
    """A model's files are missing, broken or of a kind that is not supported."""


class RequestFailure(Exception):
    """Ends one request. The message is for its producer, and never quotes the request's texts."""

    def __init__(self, code: str, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return RequestFailure, (self.code, self.message, self.index)

    @property
    def status(self) -> str:
        return self.code if self.code in ("cancelled", "timed_out") else "error"


def one_of(supported: Iterable[Choice], value: object, setting: str) -> Choice:
    """A model's setting, which is refused unless it is supported."""
    for choice in supported:
        if choice == value:
            return choice
    raise ModelError(f"{setting} is {value!r}; supported are {', '.join(supported)}")


def invalid(message: str, index: int | None = None) -> RequestFailure:
    return RequestFailure("invalid_request", message, index)


def cancelled() -> RequestFailure:
    return RequestFailure("cancelled", "the request was cancelled")


def timed_out() -> RequestFailure:
    return RequestFailure("timed_out", "the request's allotted time ran out")


def output_too_large(size: int | str, most: int) -> RequestFailure:
    return RequestFailure(
        "too_large",
        f"the output would take {size} bytes, and the limit is {most} (--max-reply-bytes); "
        "send fewer texts at a time",
    )


def not_finite(item: int) -> RequestFailure:
    return RequestFailure("engine_error", f"the model gave NaN or infinity for item {item}", item)


def failed_twice(error: Exception) -> RequestFailure:
    return RequestFailure(
        "engine_error", f"the engine failed twice on this request ({type(error).__name__})"
    )
