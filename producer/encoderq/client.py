"""`Client`: sends requests through the plain door."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, Literal, Self, overload

import redis

from encoderq import cancels, keys, wire
from encoderq.connection import (
    OUTAGES,
    SOCKET_TIMEOUT_S,
    connect,
    default_url,
    lua,
    ride_out,
)
from encoderq.errors import NoDefaultModel, QueueFull
from encoderq.handle import Handle, Result
from encoderq.keys import Lane
from encoderq.presence import served_models
from encoderq.results import EmbedResult, EncodeResult

_FULL_POLL_S = 0.02


class Client:
    """A producer. One client may be shared by threads.

    Args:
        url: Of Redis. By default `ENCODERQ_REDIS`, or else `redis://localhost:6379/0`.
        model: Where requests go unless they name a model. It may be left out while only one is
            served; the client then keeps to that one, so that its vectors stay comparable.
        max_queued: A request is not sent while its model's lane holds this many.
        queue_timeout_s: How long to wait for room before raising `QueueFull`. `None` is forever.
        reconnect_s: How long Redis may be away before redis-py's `ConnectionError` is raised.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        model: str | None = None,
        max_queued: int = 100_000,
        queue_timeout_s: float | None = 60.0,
        reconnect_s: float = 15.0,
    ) -> None:
        self._redis = connect(url or default_url())
        self._submit = self._redis.register_script(lua("encoderq", "submit"))
        self._model = None if model is None else keys.check_model_name(model)
        self._max_queued = max_queued
        self._queue_timeout_s = queue_timeout_s
        self._reconnect_s = reconnect_s

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        normalize: bool | None = None,
        dimensions: int | None = None,
        dtype: Literal["float32", "float16", "int8", "ubinary"] | None = None,
        overflow: Literal["truncate", "error"] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> EmbedResult:
        """One vector for each text. `options` are those of `submit`.

        If `timeout` seconds pass first, the request is cancelled and `TimeoutError` is raised.
        """
        handle = self.submit(
            "embed",
            texts=texts,
            prompt_name=prompt_name,
            prompt=prompt,
            normalize=normalize,
            dimensions=dimensions,
            dtype=dtype,
            overflow=overflow,
            **options,
        )
        return self._get_or_cancel(handle, timeout)

    def encode(
        self,
        texts: str | Iterable[str] | None = None,
        *,
        input_ids: Iterable[Sequence[int]] | None = None,
        dtype: Literal["float32", "float16"] | None = None,
        overflow: Literal["truncate", "error"] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> EncodeResult:
        """The last hidden state of every token, of either `texts` or `input_ids`. See `embed`."""
        handle = self.submit(
            "encode", texts=texts, input_ids=input_ids, dtype=dtype, overflow=overflow, **options
        )
        return self._get_or_cancel(handle, timeout)

    @overload
    def submit(self, task: Literal["embed"], **fields: Any) -> Handle[EmbedResult]: ...
    @overload
    def submit(self, task: Literal["encode"], **fields: Any) -> Handle[EncodeResult]: ...
    @overload
    def submit(self, task: str, **fields: Any) -> Handle[Any]: ...

    def submit(
        self, task: str, *, model: str | None = None, lane: Lane = "live", **fields: Any
    ) -> Handle[Any]:
        """Enqueue a request without waiting for it.

        Args:
            task: Such as `"embed"`.
            model: Instead of the client's.
            lane: `"live"` work runs before `"bulk"` work.
            **fields: The task's own, and `allotted_ms`, `job` and `traceparent`.
        """
        if lane not in keys.LANES:
            raise ValueError(f"lane must be 'live' or 'bulk', not {lane!r}")
        if reserved := fields.keys() & {"id", "reply_to"}:
            raise TypeError(f"the client sets {reserved.pop()} itself")
        model = self._default_model() if model is None else keys.check_model_name(model)
        request = {"id": os.urandom(16).hex(), "task": task}
        request.update((name, value) for name, value in fields.items() if value is not None)
        self._enqueue(keys.requests(model, lane), request["id"], wire.pack_request(request))
        return Handle(self._redis, request, model, self._reconnect_s)

    def cancel(self, *ids: str) -> None:
        """Cancel requests by id, whoever sent them. No worker needs to be up."""
        ride_out(lambda: cancels.store(self._redis, "id", ids), self._reconnect_s)

    def cancel_job(self, job: str) -> None:
        """Cancel every request sent so far with this `job`. Later ones run as usual."""
        ride_out(lambda: cancels.cancel_job(self._redis, job), self._reconnect_s)

    def models(self) -> list[str]:
        """The names that live workers serve."""
        return ride_out(lambda: served_models(self._redis), self._reconnect_s)

    def close(self) -> None:
        self._redis.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def _default_model(self) -> str:
        if self._model is None:
            served = self.models()
            if not served:
                raise NoDefaultModel(
                    "no worker is alive; start one with `encoderq worker --model ID`, or pass "
                    "model= to queue requests until one is"
                )
            if len(served) > 1:
                raise NoDefaultModel(f"pass model= to choose among {', '.join(served)}")
            self._model = served[0]
        return self._model

    def _enqueue(self, stream: str, request_id: str, packed: bytes) -> None:
        repeats_ms = round((self._reconnect_s + 3 * SOCKET_TIMEOUT_S) * 1000)
        call = ([stream, keys.sent(request_id)], [packed, self._max_queued, repeats_ms])
        start = time.monotonic()
        while True:
            try:
                if ride_out(lambda: self._submit(*call), self._reconnect_s):
                    return
                cause = f"{stream} holds {self._max_queued} requests or more (max_queued)"
            except redis.OutOfMemoryError:
                cause = "Redis is at its memory limit (maxmemory)"
            waited = time.monotonic() - start
            if self._queue_timeout_s is not None and waited >= self._queue_timeout_s:
                raise QueueFull(cause)
            time.sleep(_FULL_POLL_S)

    def _get_or_cancel(self, handle: Handle[Result], timeout: float | None) -> Result:
        """The caller never sees the handle, so nobody could read a reply that came later."""
        try:
            return handle.get(timeout)
        except (TimeoutError, KeyboardInterrupt):
            with suppress(*OUTAGES):
                cancels.store(self._redis, "id", [handle.id])
            raise
