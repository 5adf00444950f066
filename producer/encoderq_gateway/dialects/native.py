"""encoderq's own API: the native protocol's tasks and replies as JSON."""

import hashlib
import os
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import QueryParams
from starlette.responses import Response
from typing_extensions import TypedDict

from encoderq import wire
from encoderq.keys import Lane
from encoderq.pending import PendingRequest
from encoderq.tasks import TASKS, TaskSpec
from encoderq_gateway.call import Call
from encoderq_gateway.config import MOST_ALLOTTED_MS
from encoderq_gateway.dialects import Count
from encoderq_gateway.dispatcher import Reply, pending_request
from encoderq_gateway.errors import HttpError, invalid, unsupported
from encoderq_gateway.operation import Dialect, json_response

_MOST_WAIT_MS = 60_000
_TICKET = re.compile(r"[0-9a-f]{32}\.(live|bulk)\.([A-Za-z0-9._-]{1,128})")


class ErrorDetail(TypedDict):
    code: str
    message: str
    index: int | None


class Error(TypedDict):
    error: ErrorDetail


def _error(failure: HttpError) -> Error:
    return {"error": {"code": failure.code, "message": failure.message, "index": failure.index}}


dialect = Dialect("encoderq", _error)


class Tensor(Struct, forbid_unknown_fields=True):
    """`data` is little-endian bytes, row by row."""

    dtype: str
    shape: list[int]
    data: bytes


_COMMON_FIELDS: dict[str, Any] = {
    "model": str,
    "lane": Lane,
    "allotted_ms": Annotated[int, Meta(ge=1, le=MOST_ALLOTTED_MS)],
    "job": str,
    "revision": str,
}
# Workers check every field. These types decode base64, and describe the fields in OpenAPI.
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("query", "prompt", "prompt_name", "dtype", "overflow", "language"), str),
    **dict.fromkeys(("dimensions", "top_k", "max_new_tokens", "max_tokens"), Count),
    "overlap": Annotated[int, Meta(ge=0, lt=1 << 31)],
    "texts": str | list[str | list[str]],
    "scores": str,
    **dict.fromkeys(("normalize", "timestamps", "translate"), bool),
    "lookahead": bool | list[int],
    "input_ids": list[list[int]],
    "input_features": Tensor,
    "audio": bytes,
}


class Answer(TypedDict):
    """`result` has the fields that the protocol gives the task, with arrays as lists."""

    id: str
    status: Literal["ok"]
    model: str
    revision: str
    precision: str | None
    result: dict[str, Any]


class Pending(TypedDict):
    id: str
    status: Literal["pending"]


def _add_task(task: str, spec: TaskSpec) -> None:
    types = {name: _TYPES.get(name, object) for name in (spec.items, *spec.options)}
    kind = msgspec.defstruct(
        task.title().replace("_", "") + "Task",
        [(name, hint | None, None) for name, hint in (types | _COMMON_FIELDS).items()],
        forbid_unknown_fields=True,
    )
    summary = f"Run {task}, which needs {spec.needs}."

    @dialect.route("POST", f"/tasks/{task}", body=kind, summary=summary)
    async def run(call: Call, body: Struct) -> Answer:
        fields = _fields(call, body)
        return _answer(await call.run(task, await call.model(fields.pop("model"), task), **fields))

    summary = f"Queue {task}, to be fetched later."

    @dialect.route("POST", f"/tasks/{task}/submit", body=kind, summary=summary, status=202)
    async def submit(call: Call, body: Struct) -> Pending:
        fields = _fields(call, body)
        model, give_up = await call.model(fields.pop("model"), task), call.give_up
        if task not in model.about["tasks"]:
            raise unsupported(f"{model.name} can do only {', '.join(model.about['tasks'])}")
        if not call.asks_for_time:
            call.allot(MOST_ALLOTTED_MS)
        ticket = f"{os.urandom(16).hex()}.{call.lane or 'live'}.{model.name}"
        fields |= call.common_fields(fields.pop("job"))
        await call.gateway.dispatcher.leave(_request_of(call, ticket, task), fields, give_up)
        call.answer_headers["location"] = f"/requests/{ticket}"
        return {"id": ticket, "status": "pending"}


for _task in TASKS.items():
    _add_task(*_task)


@dialect.route("GET", "/requests/{id}", answer=Answer)
async def fetch(call: Call) -> Answer | Response:
    """A queued request's outcome, or 202 if there is none yet. ?wait_ms=N waits for one."""
    wait_ms = QueryParams(call.scope["query_string"]).get("wait_ms", "0")
    if not (re.fullmatch(r"[0-9]{1,5}", wait_ms) and int(wait_ms) <= _MOST_WAIT_MS):
        raise invalid(f"wait_ms must be a whole number from 0 to {_MOST_WAIT_MS}")
    ticket = call.scope["path_params"]["id"]
    reply = await call.gateway.dispatcher.fetch(_request_of(call, ticket), int(wait_ms) / 1000)
    if isinstance(reply, dict):
        return _answer({**reply, "id": ticket})
    if not reply:
        raise _not_found()
    return json_response(Pending(id=ticket, status="pending"), 202, None)


@dialect.route("DELETE", "/requests/{id}", status=204, answer=None)
async def delete(call: Call) -> Response:
    """Cancel a queued request, or delete its outcome."""
    request = _request_of(call, call.scope["path_params"]["id"])
    if not await call.gateway.dispatcher.withdraw(request):
        raise _not_found()
    return Response(status_code=204)


@dialect.route("DELETE", "/jobs/{name:path}", status=204, answer=None)
async def cancel_job(call: Call) -> Response:
    """Cancel every request that this tenant has sent so far with this job."""
    await call.gateway.dispatcher.cancel_job(call.job_label(call.scope["path_params"]["name"]))
    return Response(status_code=204)


@dialect.route("GET", "/metrics", answer=None)
async def metrics(call: Call) -> Response:
    """The gateway's metrics, for Prometheus."""
    return Response(call.gateway.metrics.text(), media_type=CONTENT_TYPE_LATEST)


def _fields(call: Call, body: Struct) -> dict[str, Any]:
    """A body's fields. Its lane and allotted time go to `call`, over those of the headers."""
    fields = msgspec.structs.asdict(body)
    call.lane = fields.pop("lane") or call.lane
    if allotted_ms := fields.pop("allotted_ms"):
        call.allot(allotted_ms)
    if tensor := fields.get("input_features"):
        fields["input_features"] = msgspec.structs.asdict(tensor)
    if fields.get("texts") is not None and fields.get("overflow", "") is None:
        fields["overflow"] = call.overflow(None)
    return fields


def _request_of(call: Call, ticket: str, task: str = "") -> PendingRequest:
    """The request that an id stands for. To any other tenant, the same id stands for none."""
    if not (match := _TICKET.fullmatch(ticket)):
        raise _not_found()
    request_id = hashlib.sha256(f"{call.tenant}:{ticket}".encode()).hexdigest()[:32]
    lane: Lane = "live" if match[1] == "live" else "bulk"
    return pending_request(request_id, task, match[2], lane, call.tenant)


def _not_found() -> HttpError:
    message = "there is no such request: it was deleted, its outcome expired, or Redis lost it"
    return HttpError(404, "request_not_found", message)


def _answer(reply: Reply) -> Answer:
    result = {name: _listed(value) for name, value in reply["result"].items()}
    return {
        "id": reply["id"],
        "status": "ok",
        "model": reply["model"],
        "revision": reply["revision"],
        "precision": reply.get("precision"),
        "result": result,
    }


def _listed(value: Any) -> Any:
    return wire.array(value) if isinstance(value, dict) and "data" in value else value
