"""The worker's connection to Redis, which waits out whatever Redis does."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import redis
import structlog

from encoderq.connection import connect, lua, without_secrets
from encoderq_worker.errors import StartupError
from encoderq_worker.threads import Stopped

log = structlog.get_logger()

T = TypeVar("T")

_RETRY_S = 0.1
_LOG_EVERY_S = 10.0


class Link:
    def __init__(self, url: str) -> None:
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
