"""One HTTP request, as a dialect's handler sees it."""

import time
from collections.abc import Sequence
from typing import Any

from starlette.types import Scope

from encoderq import RequestError, keys
from encoderq.keys import Lane
from encoderq_gateway.auth import ApiKeys
from encoderq_gateway.bodies import BodyReader
from encoderq_gateway.catalog import Catalog, Model
from encoderq_gateway.config import MOST_ALLOTTED_MS, GatewayConfig
from encoderq_gateway.dispatcher import GatewayDispatcher, Reply
from encoderq_gateway.errors import HttpError, invalid
from encoderq_gateway.metrics import Metrics

LANE, ALLOTTED_MS, JOB = "X-Encoderq-Lane", "X-Encoderq-Allotted-Ms", "X-Encoderq-Job"
_LANE, _ALLOTTED_MS, _JOB = (name.lower().encode() for name in (LANE, ALLOTTED_MS, JOB))
_LANES = {lane.encode(): lane for lane in keys.LANES}
_MOST_LABEL_CHARS = 128


class Gateway:
    """What all the requests of one process share."""

    def __init__(self, config: GatewayConfig) -> None:
        self.config = config
        self.api_keys = ApiKeys(config.api_keys)
        self.bodies = BodyReader(config.max_request_bytes)
        self.dispatcher = GatewayDispatcher(config)
        self.catalog = Catalog(self.dispatcher, config.default_models)
        self.metrics = Metrics()


class Call:
    """A request's tenant and headers, and its way to the workers."""

    def __init__(self, gateway: Gateway, scope: Scope) -> None:
        self.gateway, self.scope = gateway, scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.started_at = time.monotonic()
        self.tenant = keys.DEFAULT_TENANT
        #: Those of its answer.
        self.answer_headers: dict[str, str] = {}
        self.lane: Lane | None = None
        self.allotted_ms = gateway.config.allotted_ms
        self.asks_for_time = False
        #: What its body calls the protocol's `texts`.
        self.items_name = "texts"
        self._cuts_left = False

    def read_headers(self, needs_key: bool) -> None:
        headers = self.headers
        if needs_key:
            self.tenant = self.gateway.api_keys.tenant_of(headers.get(b"authorization", b""))
        if _LANE in headers:
            if (lane := _LANES.get(headers[_LANE])) is None:
                raise invalid(f"{LANE} must be live or bulk")
            self.lane = lane
        if (given := headers.get(_ALLOTTED_MS)) is not None:
            if not (given.isdigit() and len(given) < 16 and 0 < int(given) <= MOST_ALLOTTED_MS):
                raise invalid(f"{ALLOTTED_MS} must be a whole number from 1 to {MOST_ALLOTTED_MS}")
            self.allot(int(given))

    def allot(self, milliseconds: int) -> None:
        self.allotted_ms, self.asks_for_time = milliseconds, True

    @property
    def give_up(self) -> float:
        """When its time is over, on the monotonic clock."""
        return self.started_at + self.allotted_ms / 1000

    async def model(self, name: str | None, *tasks: str) -> Model:
        return await self.gateway.catalog.find(name, tasks, self.give_up)

    def overflow(self, may_truncate: bool | None, from_left: bool = False) -> str:
        """The protocol's field. Workers cut only a text's end, so no other cut may be needed."""
        self._cuts_left = from_left and may_truncate is not False
        if from_left:
            return "error"
        if may_truncate is None:
            return self.gateway.config.overflow
        return "truncate" if may_truncate else "error"

    def job_label(self, job: str) -> str:
        """A job's label in Redis. No tenant's name has a colon, so no two tenants share one."""
        prefix = f"http:{self.tenant}:"
        if not 0 < len(job) <= (most := _MOST_LABEL_CHARS - len(prefix)) or not job.isprintable():
            raise invalid(f"a job's name must have 1 to {most} printable characters")
        return prefix + job

    def common_fields(self, job: str | None = None) -> dict[str, Any]:
        """What the headers add to a request."""
        fields: dict[str, Any] = {
            "allotted_ms": max(round((self.give_up - time.monotonic()) * 1000), 1)
        }
        if job := job or self.headers.get(_JOB, b"").decode(errors="surrogateescape"):
            fields["job"] = self.job_label(job)
        if parent := self.headers.get(b"traceparent"):
            fields["traceparent"] = parent[:_MOST_LABEL_CHARS].decode("latin-1")
        return fields

    async def run(self, task: str, model: Model, priority: int | None = 0, **fields: Any) -> Reply:
        """Have a worker do a task. Without a header, a `priority` above 0 takes the bulk lane."""
        fields |= self.common_fields(fields.pop("job", None))
        fields["model"], fields["tenant"] = model.name, self.tenant
        fields["lane"] = self.lane or ("bulk" if priority and priority > 0 else "live")
        try:
            reply: Reply = await self.gateway.dispatcher.call(
                task, fields["allotted_ms"] / 1000, fields
            )
        except RequestError as error:
            error.message = error.message.replace("texts[", f"{self.items_name}[")
            if self._cuts_left and error.code == "too_large" and error.index is not None:
                error.message += ", and only a text's end can be cut"
            raise
        if truncated := sum(reply["result"].get("truncated", ())):
            self.answer_headers["x-encoderq-truncated"] = str(truncated)
        return reply


def check_token_limit(tokens: Sequence[int], most: int | None, field: str) -> None:
    """Refuse to pass off a text as cut where the caller asked, since only workers cut texts."""
    if most and most > 0:
        for index, count in enumerate(tokens):
            if count > most:
                message = (
                    f"item {index} has {count} tokens, and cannot be cut at {field}; leave that "
                    "out, or start the worker with --max-model-len"
                )
                raise HttpError(400, "unsupported", message, index)
