"""Opens Redis the same way for clients, workers, Celery and commands."""

import re
from importlib.resources import files
from inspect import signature
from typing import Any

import redis
from typing_extensions import Self

from encoderq import redis_url
from encoderq.connection_classes import ASYNC, BLOCKING
from encoderq.primary import Primary, Sentinels
from encoderq.redis_url import BadUrl, with_database

#: A server that says nothing for this long is taken to be gone. A URL may allow it more.
SOCKET_TIMEOUT_S = 5.0
_SENTINEL_TIMEOUT_S = 1.0
_FAILOVER_S = 15.0
# Else each new connection looks up redis-py's version, and tells it to Redis.
_NO_VERSION = (
    {"driver_info": None}
    if "driver_info" in signature(redis.connection.AbstractConnection).parameters
    else {"lib_name": None, "lib_version": None}
)
_LOGIN = {"username", "password"}


class RedisTarget:
    """The Redis that a URL names. It opens nothing before a connection's first command.

    No connection repeats a command, since only the caller knows whether that is safe.

    Raises:
        BadUrl: Also for an option that redis-py does not know.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.parsed = parsed = redis_url.parse(url)
        self.primary = Primary(_sentinels(parsed) if parsed.sentinels else None)
        #: How long a command or a starting worker waits for it. With Sentinels, an absent primary
        #: is likely to be replaced; without, the URL is likely to be wrong.
        self.patience_s = _FAILOVER_S if parsed.sentinels else 0.0
        timeout_s = max(parsed.options.get("socket_timeout", 0), SOCKET_TIMEOUT_S)
        self._options = _options(parsed.options, self.primary, timeout_s)
        try:
            self.connection()
        except (TypeError, ValueError, redis.RedisError):
            raise BadUrl from None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url,)

    @property
    def database(self) -> int:
        return int(self._options.get("db", 0))

    def with_database(self, database: int) -> Self:
        """Another database of the same server."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), url=with_database(self.url, database))
        other._options = self._options | {"db": database}
        return other

    def pool_options(self, **more: Any) -> dict[str, Any]:
        """The arguments of redis-py's `ConnectionPool`."""
        kind = BLOCKING[self.parsed.scheme]
        return {"connection_class": kind, "max_connections": 1 << 16, **self._options, **more}

    def client(self, **more: Any) -> Any:
        """A redis-py client with a pool of its own."""
        return _with_own_pool(**self.pool_options(**more))

    def connection(self) -> Any:
        """A connection for the caller alone."""
        return BLOCKING[self.parsed.scheme](**self._options)

    def async_connection(self) -> Any:
        return ASYNC[self.parsed.scheme](**self._options)


def connect(url: str, retry: Any = None, **more: Any) -> Any:
    """A redis-py client. It repeats no command, unless it is given redis-py's `retry`."""
    return RedisTarget(url).client(retry=retry, **more)


def _with_own_pool(**options: Any) -> Any:
    """A client that closes its pool. redis-py 5.0.0 lacks `from_pool`, which does the same."""
    client = redis.Redis(connection_pool=redis.ConnectionPool(**options))
    client.auto_close_connection_pool = True
    return client


def _options(given: dict[str, Any], primary: Primary, timeout_s: float) -> dict[str, Any]:
    return {
        "socket_connect_timeout": timeout_s,
        **given,
        "socket_timeout": timeout_s,
        "primary": primary,
        "protocol": 2,
        **_NO_VERSION,
    }


def _sentinels(url: redis_url.RedisUrl) -> Sentinels:
    """Open the Sentinels. One that asks for a login gets its own, or else the primary's."""
    tls = {name: value for name, value in url.options.items() if name.startswith("ssl_")}
    shared = {name: value for name, value in url.options.items() if name in _LOGIN}
    logins = [url.sentinel_login] if url.sentinel_login or not shared else [{}, shared]

    def client(host: str, port: int, login: dict[str, str]) -> Any:
        given = {"host": host, "port": port, **tls, **login}
        options = _options(given, Primary(), _SENTINEL_TIMEOUT_S)
        return _with_own_pool(connection_class=BLOCKING[url.scheme], **options)

    return Sentinels(url.service, [[client(*at, each) for each in logins] for at in url.sentinels])


def lua(package: str, name: str) -> str:
    """A package's `lua/NAME.lua`, after the helpers that all scripts share.

    A line `-- include OTHER` brings in that file, from the same package or else from this one.
    """

    def read(name: str) -> str:
        paths = [files(owner) / "lua" / f"{name}.lua" for owner in (package, "encoderq")]
        text = next(path for path in paths if path.is_file()).read_text(encoding="utf-8")
        return re.sub(r"(?m)^-- include (\w+)$", lambda match: read(match[1]), text)

    return read("common") + read(name)
