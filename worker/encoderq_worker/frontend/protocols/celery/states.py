"""A request's outcome as Celery names and stores it."""

from datetime import UTC, datetime
from typing import Any

import msgpack
import orjson
from celery.exceptions import TaskRevokedError, TimeLimitExceeded

from encoderq import wire
from encoderq_worker.frontend.protocols.celery.envelope import Envelope
from encoderq_worker.frontend.request import Request

RESULTS = "celery-task-meta-"
_CODES_OF_BAD_REQUESTS = ("invalid_request", "unsupported", "too_large", "wrong_revision")


def has_expired(request: Request) -> bool:
    envelope = request.envelope
    is_first = isinstance(envelope, Envelope) and envelope.expires_ms <= request.deadline_ms
    return is_first and request.status == "timed_out"


def celery_failure(request: Request) -> tuple[str, Exception]:
    """The state and the exception of a request of either protocol that has failed."""
    failure = request.failure
    if failure is None:
        raise RuntimeError("the request has not failed")
    if failure.code == "cancelled":
        return "REVOKED", TaskRevokedError("revoked")
    if has_expired(request):
        return "REVOKED", TaskRevokedError("expired")
    if failure.code == "timed_out":
        envelope = request.envelope
        plain_s = (request.deadline_ms - request.enqueued_ms) / 1000
        return "FAILURE", TimeLimitExceeded(envelope.limit_s if envelope else round(plain_s, 6))
    kind = ValueError if failure.code in _CODES_OF_BAD_REQUESTS else RuntimeError
    return "FAILURE", kind(failure.message, failure.code, failure.index)


def encode_state(
    request: Request, envelope: Envelope, serializer: str, answerer: dict[str, str]
) -> bytes:
    """Encode a result as Celery stores it. `status` comes first, where results.lua looks for it."""
    if request.failure:
        state, error = celery_failure(request)
        kind = type(error)
        value = {
            "exc_type": kind.__name__,
            "exc_message": error.args,
            "exc_module": kind.__module__,
        }
    else:
        state, value = "SUCCESS", request.result()
    meta = {
        "status": state,
        "result": value,
        "traceback": None,
        "children": (),
        "date_done": datetime.now(UTC),
        "task_id": request.id,
        **answerer,
    }
    if envelope.group:
        meta["group_id"] = envelope.group
    if envelope.parent_id:
        meta["parent_id"] = envelope.parent_id
    if serializer == "json":
        return orjson.dumps(meta, default=_nested_lists, option=orjson.OPT_SERIALIZE_NUMPY)
    return bytes(msgpack.packb(meta, default=_tensor_or_time))


def decode_state(stored: bytes) -> dict[str, Any]:
    """Decode a stored result. Another app's worker may have used its own serializer."""
    return dict(orjson.loads(stored) if stored.startswith(b"{") else msgpack.unpackb(stored))


def _nested_lists(array: Any) -> Any:
    """orjson itself writes only arrays that are contiguous."""
    return array.tolist() if array.flags.c_contiguous else array.copy(order="C")


def _tensor_or_time(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else wire.tensor(value)
