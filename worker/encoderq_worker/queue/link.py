"""The worker's connection to Redis, which waits out whatever Redis does."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import redis
import structlog

from encoderq.connection import connect, lua, with_database, without_secrets
from encoderq_worker.errors import StartupError
from encoderq_worker.threads import Stopped

log = structlog.get_logger()

T = TypeVar("T")

_RETRY_S = 0.1
_LOG_EVERY_S = 10.0


class Link:
    def __init__(self, url: str) -> None:
        self._url = url
        self.shown_url = without_secrets(url)
        try:
            self.redis = connect(url)
        except ValueError as error:
            raise StartupError(f"--redis is not a Redis URL: {error}") from None
        #: Set last of all, when nothing more is to be written.
        self.closed = threading.Event()
        self.database: int = self.redis.get_connection_kwargs().get("db", 0)
        #: Our monotonic clock less Redis's, as of the last claim.
        self.clock_offset_s = 0.0
        self.failed_at = -float("inf")
        self._logged_at = -float("inf")

    def script(self, name: str) -> Any:
        """It loads itself again after the script cache is flushed."""
        return self.redis.register_script(lua("encoderq_worker.queue", name))

    def persist(self, call: Callable[[], T], stop: threading.Event | None = None) -> T:
        """Repeat `call`, which must be safe to repeat, until it works or we are told to stop."""
        failed = False
        while True:
            try:
                result = call()
            except redis.RedisError as error:
                now = self.failed_at = time.monotonic()
                if now - self._logged_at > _LOG_EVERY_S:
                    self._logged_at, failed = now, True
                    log.warning("Redis failed; trying until it works", error=str(error))
                if (stop or self.closed).wait(_RETRY_S):
                    raise Stopped from None
            else:
                if failed:
                    log.info("Redis works again")
                return result

    def database_at(self, url: str) -> int:
        """The number of a database of this same Redis, given as a URL or as the number itself."""
        try:
            if url.isdecimal():
                with connect(with_database(self._url, int(url))) as other:
                    other.ping()
                return int(url)
            with connect(url) as other:
                if other.info()["run_id"] == self.redis.info()["run_id"]:
                    return int(other.get_connection_kwargs().get("db", 0))
        except (redis.RedisError, ValueError) as error:
            raise StartupError(f"cannot use --result-backend: {error}") from None
        raise StartupError(
            "--result-backend must be a database of the same Redis as --redis, because a result "
            "is stored and its request removed in one step"
        )

    def check_server(self) -> None:
        """Refuse a Redis that cannot work, and warn of one that can lose requests."""
        try:
            info = self.redis.info()
        except redis.RedisError as error:
            raise StartupError(
                f"cannot use Redis at {self.shown_url}: {error} "
                "Start Redis, or name another with --redis"
            ) from None
        if info.get("cluster_enabled"):
            raise StartupError("Redis Cluster is not supported; use a Redis with one primary")
        if info.get("role") != "master":
            raise StartupError(f"{self.shown_url} is a replica; use its primary")
        if int(str(info["redis_version"]).partition(".")[0]) < 7:
            raise StartupError(f"Redis is {info['redis_version']}, and 7.0 or later is needed")

        if not info.get("aof_enabled"):
            log.warning("Redis can lose queued requests when it restarts; set appendonly yes")
        if info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction":
            log.warning("Redis may evict requests or replies; set maxmemory-policy noeviction")
