"""Which HTTP status each failure gets. The dialects give it their own shapes."""

import redis

from encoderq import Cancelled, QueueFull, RequestError, TimedOut

_STATUS_OF_CODE = {"invalid_request": 400, "unsupported": 400, "wrong_revision": 409}


class HttpError(Exception):
    """A failure as the caller is told of it. `index` is the item at fault, if it was one."""

    def __init__(self, status: int, code: str, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.index = status, code, index
        # It may quote a caller's word that is not valid Unicode.
        self.message = message.encode(errors="replace").decode()

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"www-authenticate": "Bearer"}
        return {"retry-after": "1"} if self.status in (429, 503) else {}


def invalid(message: str, index: int | None = None) -> HttpError:
    return HttpError(400, "invalid_request", message, index)


def unsupported(message: str) -> HttpError:
    return HttpError(400, "unsupported", message)


def as_http_error(error: BaseException) -> HttpError | None:
    """What to answer for one of the client's errors, or None for a fault of our own."""
    match error:
        case HttpError():
            return error
        case RequestError(code="too_large"):
            status = 413 if error.index is None else 400
            return HttpError(status, error.code, error.message, error.index)
        case RequestError():
            status = _STATUS_OF_CODE.get(error.code, 500)
            return HttpError(status, error.code, error.message, error.index)
        case Cancelled():
            # Not 409, which OpenAI's clients would send again.
            return HttpError(410, "cancelled", str(error))
        case QueueFull():
            return HttpError(429, "queue_full", str(error).replace("max_queued", "--max-queued"))
        case redis.RedisError() | TimeoutError(__cause__=redis.RedisError()):
            # Its own text names Redis's address, which is for the log.
            return HttpError(503, "unavailable", "the gateway cannot use Redis")
        case TimedOut() | TimeoutError():
            return HttpError(504, "timed_out", str(error))
    return None
