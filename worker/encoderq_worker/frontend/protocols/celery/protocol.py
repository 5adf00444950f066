"""The Celery protocol: a task message in, and a state in Celery's result backend out."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from encoderq import keys
from encoderq.tasks import TASKS
from encoderq_worker.broker.streams import Origin
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import RequestFailure, invalid
from encoderq_worker.core.types import with_text_keys
from encoderq_worker.frontend.cancel_set import Label, digest, shared_labels
from encoderq_worker.frontend.protocols.base import (
    EntryFields,
    Outcome,
    commit_deadline_ms,
    read_params,
)
from encoderq_worker.frontend.protocols.celery import decoding
from encoderq_worker.frontend.protocols.celery.envelope import Envelope, stamp_labels
from encoderq_worker.frontend.protocols.celery.states import RESULTS, encode_state
from encoderq_worker.frontend.request import Request
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.tasks.fields import as_identifier, quoted

TASK_PREFIX = "encoderq."
_HEADER_BYTES = 65_536
_MOST_STAMPS = 1024
_NO_LIMITS = WorkerConfig(max_request_bytes=1 << 29, max_texts=1 << 29)


class CeleryProtocol:
    def __init__(self, spec: ModelSpec, config: WorkerConfig, precision: str = "fp32") -> None:
        self._spec = spec
        self._answerer = {"model": spec.name, "revision": spec.revision, "precision": precision}
        self._config = config
        self._most_bytes = config.max_request_bytes * 4 // 3 + _HEADER_BYTES

    def identify(self, request: Request, entry: EntryFields) -> None:
        message, embed = decoding.salvage(entry.get(b"envelope", b""))
        with suppress(RequestFailure):
            if not request.id:
                _address(request, message)
            request.envelope.read_workflow(embed)

    def read(self, request: Request, entry: EntryFields) -> None:
        try:
            headers, body = self._open(request, entry.get(b"envelope", b""))
        except RequestFailure:
            # Whatever waits on this task in a workflow must hear of its failure too.
            self.identify(request, entry)
            raise
        if not isinstance(body, list) or len(body) != 3:
            raise invalid("the body must be [args, kwargs, workflow], as in Celery's protocol 2")
        args, kwargs, embed = body
        envelope: Envelope = request.envelope
        envelope.read_workflow(embed)
        envelope.read_times(headers)
        if stamps := headers.get("stamps"):
            request.labels = _labels(stamps)

        if type(parent := headers.get("traceparent")) is str:
            request.traceparent = parent[:128]
        fields, taken_ms = _fields(headers, args, kwargs), request.enqueued_ms
        sent_ms, tenant = int(entry.get(b"sent", taken_ms)), _tenant(fields.pop("tenant", None))
        is_moved = keys.suffix_of(request.origin.stream) != ""
        is_early = envelope.eta_ms > taken_ms < envelope.expires_ms and not is_moved
        if tenant != keys.DEFAULT_TENANT and not is_moved and not is_early:
            request.enqueued_ms = sent_ms
            request.delay(moves_to=tenant)
            return
        read_params(request, fields, self._spec, self._config)
        envelope.limit_s = min(envelope.limit_s, (request.deadline_ms - taken_ms) / 1000)
        request.deadline_ms = min(taken_ms + 1000 * envelope.limit_s, envelope.expires_ms)
        request.enqueued_ms = sent_ms
        if is_early:
            request.delay()

    def outcome(self, request: Request) -> Outcome:
        envelope: Envelope = request.envelope
        if envelope.is_continued:
            return Outcome("none")
        if request.is_delayed and request.moves_to:
            stream = keys.requests(request.model, request.lane, request.moves_to)
            return Outcome("move", stream, 0, b"%d" % request.enqueued_ms)
        if request.is_delayed:
            due_ms = min(envelope.eta_ms, envelope.expires_ms)
            labels = "".join(map(digest, shared_labels(request)))
            return Outcome(
                "delay", request.id, 0, f"{due_ms} {request.enqueued_ms} {labels}".encode()
            )
        if envelope.ignore_result and not envelope.workflow:
            return Outcome("result", "", commit_deadline_ms(request))
        body = encode_state(request, envelope, self._config.result_serializer, self._answerer)
        if not request.failure and len(body) > (most := self._config.max_reply_bytes):
            raise RequestFailure(
                "too_large",
                f"the result would take {len(body)} bytes, and the limit is {most} "
                "(--max-reply-bytes); send fewer texts at a time",
            )
        key = "" if envelope.ignore_result else RESULTS + request.id
        kind = "keep" if envelope.workflow else "result"
        return Outcome(kind, key, commit_deadline_ms(request), body)

    def _open(self, request: Request, payload: bytes) -> tuple[dict[str, Any], Any]:
        if len(payload) > self._most_bytes:
            raise RequestFailure(
                "too_large",
                f"the message has {len(payload)} bytes in base64, and the limit on its body is "
                f"{self._config.max_request_bytes} (--max-request-bytes)",
            )
        message = decoding.read_json(payload, "the message")
        headers = _address(request, message)
        return headers, decoding.read_body(message, headers, self._config)


def cancel_labels(envelope: bytes) -> list[Label]:
    """The labels by which a queued message, or a later step of its workflow, can be cancelled."""
    request, labels = Request(Origin("", ""), "", "live", 0, 0), list[Label]()
    with suppress(RequestFailure):
        message = decoding.read_json(envelope, "the message")
        headers = _address(request, message)
        labels += [("id", request.id), *_labels(headers.get("stamps") or {})]
        # Its own worker's limits may be higher than ours.
        labels += _nested_labels(decoding.read_body(message, headers, _NO_LIMITS))
    return labels


def _nested_labels(body: object) -> Iterator[Label]:
    """Signatures nest in many ways, so it looks in every map. A label too many does no harm."""
    unread = [body]
    while unread:
        match unread.pop():
            case list(values):
                unread += values
            case dict(fields):
                unread += fields.values()
                for field, name in (("id", "task_id"), ("job", "job")):
                    with suppress(RequestFailure):
                        value = fields.get(name, fields.get(name.encode()))
                        yield field, as_identifier(value, name)
                if isinstance(stamped := fields.get("stamped_headers"), list):
                    for header in (each for each in stamped if isinstance(each, str)):
                        yield from (("stamp", x) for x in stamp_labels(header, fields.get(header)))


def _address(request: Request, message: object) -> dict[str, Any]:
    """Sets what it takes to answer, and gives the headers."""
    if not isinstance(message, dict):
        raise invalid("the message is not a JSON object")
    headers, properties = message.get("headers"), message.get("properties")
    headers = headers if isinstance(headers, dict) else {}
    if (task_id := headers.get("id")) is None and isinstance(properties, dict):
        task_id = properties.get("correlation_id")
    request.id = as_identifier(task_id, "id")
    request.envelope = Envelope()
    request.envelope.read_place(headers)
    return headers


def _fields(headers: dict[str, Any], args: object, kwargs: object) -> dict[str, Any]:
    name = headers.get("task")
    if not isinstance(name, str) or not name.startswith(TASK_PREFIX):
        message = f"the task is {quoted(name)}, but this queue takes such as {TASK_PREFIX}embed"
        raise RequestFailure("unsupported", message)
    if not isinstance(args, list) or not isinstance(kwargs, dict):
        raise invalid("args must be a list, and kwargs a map")
    task, fields = name.removeprefix(TASK_PREFIX), with_text_keys(kwargs)
    if fields.get("task") is not None:
        raise invalid("task is not a keyword argument; the task's name says it")
    fields["task"] = task
    if args:
        first = TASKS[task].items if task in TASKS else "texts"
        if len(args) > 1 or fields.get(first) is not None:
            raise invalid(
                f"the only positional argument is {first}, and it was given more than once; in a "
                "chain, use .si() to leave out the previous step's result"
            )
        fields[first] = args[0]
    return fields


def _tenant(given: object) -> str:
    try:
        name = keys.DEFAULT_TENANT if given is None else as_identifier(given, "tenant")
        return keys.check_tenant_name(name)
    except ValueError:
        raise invalid(f"tenant must be {keys.NAME_RULE}") from None


def _labels(stamps: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(stamps, dict):
        raise invalid("stamps must be a map")
    if sum(len(each) if isinstance(each, list) else 1 for each in stamps.values()) > _MOST_STAMPS:
        raise RequestFailure("too_large", f"the message has more than {_MOST_STAMPS} stamps")
    return tuple(("stamp", label) for item in stamps.items() for label in stamp_labels(*item))
