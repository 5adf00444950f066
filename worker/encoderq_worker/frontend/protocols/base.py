"""What the native protocol and Celery's have in common."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import RequestFailure, invalid
from encoderq_worker.frontend.request import Request
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.tasks import refusal, tasks_of
from encoderq_worker.tasks.fields import Fields

PROTOCOL_VERSION = 1

EntryFields = Mapping[bytes, bytes]


class Outcome(Struct, frozen=True, gc=False):
    """What commit.lua is to write for a request."""

    kind: str
    key: str = ""
    deadline_ms: float = 0
    body: bytes = b""


class RequestProtocol(Protocol):
    """How requests are read from one kind of entry, and how their replies are written."""

    def identify(self, request: Request, entry: EntryFields) -> None:
        """Read only as much as it takes to answer. This is safe for an entry that kills workers."""

    def read(self, request: Request, entry: EntryFields) -> None:
        """Fill the request in, or raise `RequestFailure`; by then its id is set, if it has one."""

    def outcome(self, request: Request) -> Outcome:
        """Encode the reply. It raises `RequestFailure` if the result cannot be given."""


class Protocols(NamedTuple):
    """A request's `is_celery` is the index of its own."""

    native: RequestProtocol
    celery: RequestProtocol


def commit_deadline_ms(request: Request) -> float:
    """The time after which no result is written, though an error is. 0 is no deadline."""
    return 0 if request.failure or request.deadline_ms == math.inf else request.deadline_ms


def read_params(
    request: Request, values: dict[Any, Any], spec: ModelSpec, config: WorkerConfig
) -> None:
    """Check the fields that are the same in both protocols."""
    fields = Fields(values, spec, config)
    if "v" in values and fields.integer("v", 1 << 31) not in (None, PROTOCOL_VERSION):
        raise RequestFailure("unsupported", f"v must be {PROTOCOL_VERSION} for this worker")
    if "job" in values:
        request.job = fields.identifier("job")
    if "traceparent" in values:
        request.traceparent = fields.identifier("traceparent") or request.traceparent
    if "revision" in values and fields.identifier("revision") not in (None, spec.revision):
        message = (
            f"this worker serves {spec.name} at revision {spec.revision}, not the one asked for"
        )
        raise RequestFailure("wrong_revision", message)
    if "allotted_ms" in values and (allotted_ms := fields.positive("allotted_ms")):
        request.deadline_ms = min(request.deadline_ms, request.enqueued_ms + allotted_ms)

    task, tasks = fields.identifier("task"), tasks_of(spec)
    if task is None:
        raise invalid(f"task is required; {spec.name} can do {', '.join(tasks)}")
    if task not in tasks:
        raise RequestFailure("unsupported", refusal(spec, task))
    request.task = task
    params = tasks[task](fields)
    if values:
        fields.refuse_the_rest(task)
    request.params = params


def check_size(payload: bytes, config: WorkerConfig) -> None:
    if len(payload) > (most := config.max_request_bytes):
        message = (
            f"the request has {len(payload)} bytes, and the limit is {most} (--max-request-bytes)"
        )
        raise RequestFailure("too_large", message)
