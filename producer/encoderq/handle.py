"""One request, from its producer's side."""

import asyncio
from typing import Generic, TypeVar

from encoderq.dispatcher import RequestDispatcher
from encoderq.pending import PendingRequest
from encoderq.retries import moment
from encoderq.transport import finish

Result = TypeVar("Result")


class _Handle:
    def __init__(self, dispatcher: RequestDispatcher, pending: PendingRequest) -> None:
        self.id = pending.id
        self._dispatcher = dispatcher
        self._pending = pending

    async def _cancel(self) -> None:
        if self._pending.reply is None:
            await self._dispatcher.cancel([self.id])


class Handle(_Handle, Generic[Result]):
    """A request that Redis has accepted. `Client.submit` makes these."""

    def get(self, timeout: float | None = None) -> Result:
        """Wait for the result, for `timeout` seconds at most. Later calls give the same outcome.

        Raises:
            Cancelled, TimedOut, RequestError, RequestLost: The request has ended without a result.
            TimeoutError: The wait is over, but the request lives on.
        """
        result: Result = finish(self._dispatcher.receive(self._pending, moment(timeout)))
        return result

    def cancel(self) -> None:
        """Cancel the request, unless it has ended. `get` tells which came first."""
        finish(self._cancel())


class AsyncHandle(_Handle, Generic[Result]):
    """A `Handle` to await. `AsyncClient.submit` makes these."""

    async def get(self, timeout: float | None = None) -> Result:
        """Wait for the result, as `Handle.get` does. Cancelling this task cancels the request."""
        try:
            result: Result = await self._dispatcher.receive(self._pending, moment(timeout))
        except asyncio.CancelledError:
            self._dispatcher.abandon([self._pending], keep_replies=True)
            raise
        return result

    async def cancel(self) -> None:
        """Cancel the request, as `Handle.cancel` does."""
        await self._cancel()
