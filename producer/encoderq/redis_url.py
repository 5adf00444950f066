"""Reads the URLs that name a Redis."""

import os
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from redis.connection import parse_url

DEFAULT_URL = "redis://localhost:6379/0"
_SENTINEL_PORT = 26379
_FORMS = (
    "a Redis URL must look like redis://[user:password@]host:port/db, rediss://..., "
    "unix:///path?db=N or redis+sentinel://[user:password@]host:port,host:port/service/db, with "
    "special characters percent-encoded"
)
# A URL is often shared with other programs. These options are for them: they would change the
# form of Redis's answers, or repeat commands behind our back.
_IGNORED_OPTIONS = (
    "decode_responses",
    "encoding",
    "encoding_errors",
    "health_check_interval",
    "legacy_responses",
    "max_connections",
    "protocol",
    "retry_on_error",
    "retry_on_timeout",
    "timeout",
)

Address = tuple[str, int]


class BadUrl(ValueError):
    """A URL that cannot be used. The message never quotes it, since it may hold a password."""

    def __init__(self, cause: str = _FORMS) -> None:
        super().__init__(cause)


class RedisUrl(NamedTuple):
    """A parsed URL. With `sentinels`, `options` are for the primary that they name."""

    #: `redis`, `rediss` or `unix`.
    scheme: str
    #: Arguments of redis-py's connection classes.
    options: dict[str, Any]
    sentinels: list[Address]
    service: str
    #: `username` and `password`, if the Sentinels have their own.
    sentinel_login: dict[str, str]


def default_url() -> str:
    return os.environ.get("ENCODERQ_REDIS") or DEFAULT_URL


def parse(url: str) -> RedisUrl:
    """Raises `BadUrl`."""
    try:
        return _parse(url.strip())
    except ValueError:
        raise BadUrl from None


def _parse(url: str) -> RedisUrl:
    scheme, _, rest = url.partition("://")
    sentinels, service = [], ""
    if (scheme := scheme.lower()) in ("redis+sentinel", "rediss+sentinel"):
        scheme = scheme.removesuffix("+sentinel")
        authority, _, path = rest.partition("/")
        login, at, hosts = authority.rpartition("@")
        path, _, query = path.partition("?")
        service, _, database = path.partition("/")
        for host in hosts.split(","):
            parts = urlsplit(f"//{host.strip()}")
            if not parts.hostname or not service:
                raise ValueError
            sentinels.append((parts.hostname, parts.port or _SENTINEL_PORT))
        rest = f"{login}{at}/{database}?{query}"
    url = f"{scheme}://{rest}"
    if scheme != "unix":
        int(urlsplit(url).path.strip("/") or 0)  # redis-py would take any other path for 0
    options: dict[str, Any] = parse_url(url)  # type: ignore[no-untyped-call]
    for name in ("connection_class", *_IGNORED_OPTIONS):
        options.pop(name, None)
    if "ssl_cert_reqs" in options:  # Celery's docs spell it CERT_REQUIRED
        options["ssl_cert_reqs"] = options["ssl_cert_reqs"].lower().removeprefix("cert_")
    names = [name for name in ("username", "password") if f"sentinel_{name}" in options]
    own_login = {name: options.pop(f"sentinel_{name}") for name in names}
    return RedisUrl(scheme, options, sentinels, unquote(service), own_login)


def without_secrets(url: str) -> str:
    """The URL as it may be shown. A password can stand before the host, or in the query."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}" if rest else "a malformed URL"


def with_database(url: str, database: int) -> str:
    """The first `db` in the query overrides the path, whatever the scheme."""
    address, _, query = url.partition("?")
    return f"{address}?db={database}&{query}".removesuffix("&")
