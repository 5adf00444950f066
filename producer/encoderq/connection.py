"""Opens Redis the same way for clients, workers and commands."""

import os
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


def connect(url: str) -> Any:
    """A client that never repeats a command by itself: only the caller knows if that is safe."""
    return redis.Redis.from_url(
        url,
        protocol=2,
        retry=Retry(NoBackoff(), 0),
        socket_timeout=SOCKET_TIMEOUT_S,
        socket_connect_timeout=SOCKET_TIMEOUT_S,
        max_connections=1 << 16,
    )


def without_secrets(url: str) -> str:
    """The URL as it may be shown. A password can stand before the host, or in the query."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}" if rest else "a malformed URL"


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


def lua(package: str, *names: str) -> str:
    """The files `lua/NAME.lua` of a package as one script, after the helpers that all share."""
    parts = [("encoderq", "common"), *((package, name) for name in names)]
    return "\n".join(
        (files(owner) / "lua" / f"{name}.lua").read_text(encoding="utf-8") for owner, name in parts
    )
