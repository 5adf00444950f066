"""The real clients, with a dispatcher that answers by itself."""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from types import SimpleNamespace
from typing import Any, cast

import msgpack

from encoderq import keys
from encoderq.async_client import AsyncClient
from encoderq.client import Client
from encoderq.dispatcher import RequestDispatcher
from encoderq.errors import Cancelled, RequestError, TimedOut
from encoderq.methods import BaseClient
from encoderq.pending import PendingRequest
from encoderq.testing.pretend import PretendModel
from encoderq.transport import T, Transport

_REVISION = "fake"


class _FakeDispatcher(RequestDispatcher):
    """Answers a request when it is first waited for, so that until then it can be cancelled."""

    def __init__(self, name: str, model: PretendModel, tenant: str | None) -> None:
        # Every method that would send something by the transport is replaced.
        transport = cast("Transport", SimpleNamespace(interruptions=0))
        super().__init__(transport, name, 0, None, 0, tenant=tenant)
        self._name = keys.served_name(name)
        self._pretend = model
        self.requests: list[dict[str, Any]] = []
        self.failures: deque[Exception] = deque()
        self._open: dict[str, tuple[dict[str, Any], Exception | None]] = {}

    async def cancel(self, ids: Sequence[str]) -> None:
        self._cancel(ids)

    async def cancel_job(self, job: str) -> None:
        self._cancel([request["id"] for request in self.requests if request.get("job") == job])

    def abandon(self, requests: Sequence[PendingRequest], *, keep_replies: bool = False) -> None:  # noqa: ARG002
        self._cancel([pending.id for pending in requests])

    async def models(self, give_up: float = math.inf) -> list[str]:  # noqa: ARG002
        return [self._name]

    async def close(self) -> None:
        pass

    def _cancel(self, ids: Sequence[str]) -> None:
        for each in self._open.keys() & ids:
            self._open[each] = (self._open[each][0], Cancelled("the request was cancelled"))

    async def _enqueue(self, pending: PendingRequest, packed: bytes, *_waiting: Any) -> bytes:
        request = msgpack.unpackb(packed, unicode_errors="surrogatepass")
        place = zip(("model", "lane", "tenant"), pending.stream.split(":")[2:], strict=False)
        self.requests.append(request | dict(place))
        failure = self.failures.popleft() if self.failures else None
        if failure and not isinstance(failure, Cancelled | TimedOut | RequestError):
            raise failure
        self._open[pending.id] = (request, failure)
        return b""

    async def _fetch_reply(self, pending: PendingRequest, _seconds: float) -> None:
        request, failure = self._open[pending.id]
        if failure:
            raise failure
        if request.get("revision") not in (None, "", _REVISION):
            raise RequestError(f"the fake's revision is {_REVISION!r}", "wrong_revision")
        answerer = {"model": pending.model, "revision": _REVISION, "precision": "fp32"}
        pending.reply = {"status": "ok", **answerer, "result": self._pretend.answer(request)}

    async def _retry_outages(self, attempt: Callable[[], Awaitable[T]], *_waiting: Any) -> T:
        return await attempt()


class _Fake(BaseClient):
    _dispatcher: _FakeDispatcher

    def __init__(
        self,
        *,
        model: str = "fake",
        dimensions: int = 384,
        labels: Sequence[str] = ("NEGATIVE", "POSITIVE"),
        tenant: str | None = None,
    ) -> None:
        """Make a fake. `dimensions` is its vectors' width, and `labels` are those of `classify`."""
        self._dispatcher = _FakeDispatcher(model, PretendModel(dimensions, labels), tenant)

    @property
    def requests(self) -> list[dict[str, Any]]:
        """The requests that were sent, each as its fields with `model`, `lane` and any `tenant`."""
        return self._dispatcher.requests

    def fail_next(self, error: Exception) -> None:
        """The next request raises `error`. Each call is for one more request."""
        self._dispatcher.failures.append(error)


class FakeClient(_Fake, Client):
    """A `Client` whose answers are made up from the texts' words, and are the same every time."""


class FakeAsyncClient(_Fake, AsyncClient):
    """An `AsyncClient` that answers as `FakeClient` does."""
