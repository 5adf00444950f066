"""The native protocol: a msgpack map in a stream, and a msgpack map back in a list."""

from contextlib import suppress
from typing import Any

import msgspec

from encoderq import keys, wire
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import RequestFailure, invalid
from encoderq_worker.core.types import with_text_keys
from encoderq_worker.frontend.protocols.base import (
    EntryFields,
    Outcome,
    check_size,
    commit_deadline_ms,
    read_params,
)
from encoderq_worker.frontend.protocols.unpacking import salvage, unpack
from encoderq_worker.frontend.request import Request
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.tasks.fields import as_identifier, kind_of

_pack = msgspec.msgpack.Encoder(enc_hook=wire.tensor).encode


class NativeProtocol:
    """Reads msgpack requests, and encodes their replies."""

    def __init__(self, spec: ModelSpec, config: WorkerConfig, precision: str = "fp32") -> None:
        self._spec = spec
        self._precision = precision
        self._config = config

    def identify(self, request: Request, entry: EntryFields) -> None:
        with suppress(RequestFailure):
            _address(request, salvage(entry.get(b"request", b""), "id", "reply_to"))

    def read(self, request: Request, entry: EntryFields) -> None:
        if (payload := entry.get(b"request")) is None:
            raise invalid("the entry has no field named request")
        try:
            check_size(payload, self._config)
            values = unpack(payload, self._config.max_texts)
        except RequestFailure:
            self.identify(request, entry)
            raise
        if not isinstance(values, dict):
            raise invalid(f"the request must be a map, not {kind_of(values)}")
        values = with_text_keys(values)
        _address(request, values)
        read_params(request, values, self._spec, self._config)

    def outcome(self, request: Request) -> Outcome:
        reply: dict[str, Any] = {
            "id": request.id,
            "status": request.status,
            "model": self._spec.name,
            "revision": self._spec.revision,
            "precision": self._precision,
        }
        if failure := request.failure:
            reply["error"] = {"code": failure.code, "message": failure.message}
            if failure.index is not None:
                reply["error"]["index"] = failure.index
        else:
            reply["result"] = request.result()
        key = keys.REPLIES + (request.reply_to or request.id)
        return Outcome("reply", key, commit_deadline_ms(request), _pack(reply))


def _address(request: Request, values: dict[Any, Any]) -> None:
    request.id = as_identifier(values.pop("id", None), "id")
    if (reply_to := values.pop("reply_to", None)) not in (None, "", b""):
        request.reply_to = as_identifier(reply_to, "reply_to")
