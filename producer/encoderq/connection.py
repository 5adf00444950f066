"""Opens Redis the same way for clients, workers and commands."""

import os
import re
import time
from collections.abc import Callable
from importlib.resources import files
from typing import Any, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

DEFAULT_URL = "redis://localhost:6379/0"
SOCKET_TIMEOUT_S = 10.0
# Redis is away, or still loading its data.
OUTAGES = (redis.ConnectionError, redis.TimeoutError)
# These are connection errors too, but waiting does not mend them.
REFUSALS = (redis.AuthenticationError, redis.exceptions.AuthorizationError)

T = TypeVar("T")


def default_url() -> str:
    return os.environ.get("ENCODERQ_REDIS") or DEFAULT_URL


def connect(url: str, retry: Retry | None = None) -> Any:
    """By default a client that repeats no command: only the caller knows if that is safe."""
    return redis.Redis.from_url(
        url,
        protocol=2,
        retry=retry or Retry(NoBackoff(), 0),
        socket_timeout=SOCKET_TIMEOUT_S,
        socket_connect_timeout=SOCKET_TIMEOUT_S,
        max_connections=1 << 16,
        # Else each new connection looks up redis-py's version, and tells it to Redis.
        driver_info=None,
    )


def unpooled(client: Any) -> Any:
    """A connection with the client's settings, for the caller alone. It connects at first use."""
    pool = client.connection_pool
    return pool.connection_class(**pool.connection_kwargs)


def without_secrets(url: str) -> str:
    """The URL as it may be shown. A password can stand before the host, or in the query."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}" if rest else "a malformed URL"


def with_database(url: str, database: int) -> str:
    """The first `db` in the query overrides the path, whatever the scheme."""
    address, _, query = url.partition("?")
    return f"{address}?db={database}&{query}".removesuffix("&")


def ride_out(call: Callable[[], T], seconds: float) -> T:
    """Repeat `call`, which must be safe to repeat, through an outage of up to `seconds`."""
    give_up, pause = None, 0.01
    while True:
        try:
            return call()
        except REFUSALS:
            raise
        except OUTAGES:
            give_up = give_up or time.monotonic() + seconds
            if time.monotonic() + pause > give_up:
                raise
            time.sleep(pause)
            pause = min(2 * pause, 0.5)


def lua(package: str, name: str) -> str:
    """A package's `lua/NAME.lua`, after the helpers that all scripts share.

    A line `-- include OTHER` brings in that file, from the same package or else from this one.
    """

    def read(name: str) -> str:
        paths = [files(owner) / "lua" / f"{name}.lua" for owner in (package, "encoderq")]
        text = next(path for path in paths if path.is_file()).read_text(encoding="utf-8")
        return re.sub(r"(?m)^-- include (\w+)$", lambda match: read(match[1]), text)

    return read("common") + read(name)
