"""Clients for your own tests. They need no Redis, worker or model."""

from encoderq.testing.clients import FakeAsyncClient, FakeClient

__all__ = ["FakeAsyncClient", "FakeClient"]
