"""Decodes Celery's messages from strangers, in bounded time and memory, and never by pickle."""

import binascii
import json
import re
import zlib
from contextlib import suppress
from typing import Any

import orjson
from kombu.utils.json import object_hook

from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import RequestFailure, invalid
from encoderq_worker.frontend.protocols.base import check_size
from encoderq_worker.frontend.protocols.unpacking import MAX_VALUES, UNCOUNTED_BYTES, unpack
from encoderq_worker.tasks.fields import quoted

_JSON, _MSGPACK = "application/json", "application/x-msgpack"
# Of a message too large or dangerous to decode, only this much of the end is looked at. kombu
# writes the body first, and a body's workflow comes last in it.
_TAIL_BYTES = 1 << 20
_BODY_END = re.compile(rb'"body": ?"[A-Za-z0-9+/=]*+", ?|^[A-Za-z0-9+/=]*+", ?')
_WORKFLOW_START = re.compile(rb'\{"callbacks": ?|\x84\xa9callbacks')
_WORKFLOW_TRIES = 4


def read_json(text: bytes, what: str) -> Any:
    if len(text) > UNCOUNTED_BYTES and _has_too_many_values(text):
        raise RequestFailure("too_large", f"{what} holds more than {MAX_VALUES} values")
    if b'"__type__"' not in text:
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(text)
    # This one reads kombu's bytes and dates, and lets a lone surrogate by so that it can be named.
    try:
        return json.loads(text.decode(errors="surrogateescape"), object_hook=object_hook)
    except RecursionError:
        raise RequestFailure("too_large", f"{what} is nested too deeply") from None
    except (ValueError, TypeError, ArithmeticError, AttributeError, KeyError):
        raise invalid(f"{what} is not valid JSON") from None


def read_body(message: dict[str, Any], headers: dict[str, Any], config: WorkerConfig) -> Any:
    kind, body = message.get("content-type"), message.get("body")
    if kind not in (_JSON, _MSGPACK):
        raise RequestFailure(
            "unsupported", f"the content type is {quoted(kind)}; use the json or msgpack serializer"
        )
    if not isinstance(body, str):
        raise invalid("the message has no body")
    try:
        properties = message.get("properties")
        is_base64 = not isinstance(properties, dict) or properties.get("body_encoding") == "base64"
        payload = binascii.a2b_base64(body, strict_mode=True) if is_base64 else body.encode()
    except ValueError:
        raise invalid("the message's body is not valid base64") from None
    if compression := headers.get("compression"):
        payload = _inflate(payload, compression, config.max_request_bytes)
    check_size(payload, config)
    return read_json(payload, "the body") if kind == _JSON else unpack(payload, config.max_texts)


def salvage(envelope: bytes) -> tuple[dict[str, Any], Any]:
    """The message without its body, and the body's workflow, as far as they can be reached."""
    tail = envelope[-_TAIL_BYTES:]
    if not (body := _BODY_END.search(tail)):
        return {}, None
    try:
        message = read_json(b"{" + tail[body.end() :], "the message")
    except RequestFailure:
        return {}, None
    encoded = body[0].rsplit(b'"', 2)[-2]
    with suppress(ValueError):
        end = binascii.a2b_base64(encoded[len(encoded) % 4 :])
        for start in list(_WORKFLOW_START.finditer(end))[-_WORKFLOW_TRIES:]:
            with suppress(RequestFailure):
                rest = end[start.start() :]
                is_json = rest.startswith(b"{")
                return message, read_json(rest[:-1], "the body") if is_json else unpack(rest, 0)
    return message, None


def _has_too_many_values(text: bytes) -> bool:
    def count(marks: bytes) -> int:
        return marks.count(b",") + 8 * (marks.count(b"[") + marks.count(b"{"))

    if count(text) <= MAX_VALUES:
        return False
    # Those within strings do not count.
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    return text.count(b'"') > 2 * MAX_VALUES or count(b"".join(text.split(b'"')[::2])) > MAX_VALUES


def _inflate(payload: bytes, compression: object, most: int) -> bytes:
    if compression != "application/x-gzip":
        raise RequestFailure(
            "unsupported", f"the compression is {quoted(compression)}; use gzip or none"
        )
    try:
        inflated = zlib.decompressobj().decompress(payload, most + 1)
    except zlib.error:
        raise invalid("the message's body is not validly compressed") from None
    if len(inflated) > most:
        raise RequestFailure(
            "too_large", f"the body inflates past {most} bytes (--max-request-bytes)"
        )
    return inflated
