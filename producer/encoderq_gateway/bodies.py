"""Reads a request's body within its limits, and checks it against a dialect's type."""

import json
import re
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
import numpy as np
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from encoderq_gateway.errors import HttpError, invalid

MAX_DEPTH = 32
# One byte of JSON can become 30 of Python. A list or an object counts as eight values.
MAX_VALUES = 1_000_000
_FIRST_CHECK_BYTES = 1 << 16
_MOST_FORM_FIELDS = 64
# As a multiple of the largest body.
_HELD_AT_ONCE = 8
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))


class BodyReader:
    """Bounds each body, and the bytes of all the open requests of this process."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._free_bytes = _HELD_AT_ONCE * most_bytes

    async def read(self, receive: Receive, declared_bytes: int, is_json: bool) -> bytearray:
        """Read a body, and refuse it as soon as it passes a limit. `release` its size later."""
        body, check_at, has_more = bytearray(), _FIRST_CHECK_BYTES, True
        try:
            self._check_size(declared_bytes)
            while has_more:
                if (message := await receive())["type"] == "http.disconnect":
                    raise ClientDisconnect
                body += message["body"]
                self._free_bytes -= len(message["body"])
                has_more = message.get("more_body", False)
                self._check_size(len(body))
                if self._free_bytes < 0:
                    raise HttpError(429, "queue_full", "the gateway holds too many large requests")
                if is_json and (len(body) >= check_at or not has_more):
                    check_at = 2 * len(body)
                    _check_structure(body)
        except BaseException:
            self.release(len(body))
            raise
        return body

    def release(self, size: int) -> None:
        self._free_bytes += size

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            message = f"the body has more than {self._most_bytes} bytes (--max-request-bytes)"
            raise HttpError(413, "too_large", message)


def _check_structure(start: bytearray) -> None:
    """Refuse JSON, or the start of some, for its depth or its number of values."""
    if len(start) < MAX_VALUES and start.count(b"[") + start.count(b"{") <= MAX_DEPTH:
        return
    unescaped = start.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    is_too_many = np.count_nonzero(marks == ord(",")) + 8 * np.count_nonzero(opens) > MAX_VALUES
    steps = np.subtract(opens, closes, dtype=np.int8)[:MAX_VALUES]
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise HttpError(413, "too_large", f"the body is nested deeper than {MAX_DEPTH} levels")
    if is_too_many:
        raise HttpError(413, "too_large", f"the body holds more than {MAX_VALUES} values")


def parse_json(body: bytearray, kind: Any) -> Any:
    """Read UTF-8 JSON. Bad bytes and lone surrogates pass, so that a worker can name their item."""
    try:
        value = json.loads(body.decode("utf-8-sig", "surrogateescape"))
    except ValueError as error:
        raise invalid(f"the body is not JSON in UTF-8: {error}") from None
    return convert(value, kind)


async def parse_form(body: bytearray, content_type: bytes, kind: Any) -> Any:
    """Read a multipart form. A file becomes its bytes alone, and a list a text with commas."""

    async def chunks() -> AsyncGenerator[bytes, None]:
        yield bytes(body)

    if not content_type.lower().startswith(b"multipart/form-data"):
        raise invalid("the body must be multipart/form-data, as curl's -F sends it")
    headers = Headers(raw=[(b"content-type", content_type)])
    parser = MultiPartParser(headers, chunks(), max_files=1, max_fields=_MOST_FORM_FIELDS)
    parser.spool_max_size = len(body)  # so that nothing goes to the disk
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise invalid(f"the form cannot be read: {error}") from None
    values = {k: await v.read() if isinstance(v, UploadFile) else v for k, v in form.items()}
    values |= {k: ",".join(map(str, form.getlist(k))) for k in values if k.endswith("[]")}
    await form.close()
    if isinstance(values.get("file"), str):
        raise invalid("file must be an upload; curl needs an @, as in -F file=@speech.wav")
    return convert(values, kind, from_text=True)


def convert(value: Any, kind: Any, from_text: bool = False) -> Any:
    try:
        return msgspec.convert(
            value, kind, strict=not from_text, builtin_types=[bytes] if from_text else None
        )
    except UnicodeError:
        raise invalid("a field's name or value is not valid Unicode") from None
    except msgspec.ValidationError as error:
        item = re.search(r"at `\$\.\w+\[(\d+)\][^`]*`$", message := str(error))
        message = message if len(message) < 300 else f"{message[:200]}...{message[-60:]}"
        raise invalid(message, int(item[1]) if item else None) from None
