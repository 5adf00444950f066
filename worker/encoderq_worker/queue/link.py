"""The worker's connection to Redis, which waits out whatever Redis does."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import redis
import structlog

from encoderq.connection import RedisTarget, lua
from encoderq.redis_url import BadUrl, without_secrets
from encoderq.retries import Retries, is_outage
from encoderq_worker.errors import StartupError
from encoderq_worker.threads import Stopped

log = structlog.get_logger()

T = TypeVar("T")

_AFTER_A_REFUSAL_S = 0.2
_LOG_EVERY_S = 10.0


class Link:
    def __init__(self, url: str) -> None:
        self.shown_url = without_secrets(url)
        try:
            self.target = RedisTarget(url)
        except BadUrl as error:
            raise StartupError(f"--redis is wrong: {error}") from None
        self.redis = self.target.client()
        #: Set last of all, when nothing more is to be written.
        self.closed = threading.Event()
        self.database = self.target.database
        #: Our monotonic clock less Redis's, as of the last claim.
        self.clock_offset_s = 0.0
        #: When Redis was last found to be away, and when it last refused a command.
        self.failed_at = self.refused_at = -math.inf
        self.refusal = ""
        self._logged_at = -math.inf

    def script(self, name: str) -> Any:
        """It loads itself again after the script cache is flushed."""
        return self.redis.register_script(lua("encoderq_worker.queue", name))

    def persist(
        self,
        call: Callable[[], T],
        stop: threading.Event | None = None,
        final: tuple[type[redis.RedisError], ...] = (),
    ) -> T:
        """Repeat `call`, which must be safe to repeat, until it works or we are told to stop.

        A refusal, such as of a password or a key, is waited out too: an operator can mend it.

        Raises:
            CommandTooLarge: And the errors in `final`.
        """
        retries, has_logged = None, False
        while True:
            try:
                result = call()
            except final:
                raise
            except redis.RedisError as error:
                now, retries = time.monotonic(), retries or Retries()
                if is_outage(error):
                    pause_s, self.failed_at = retries.pause_after(error), now
                elif isinstance(error, redis.DataError):
                    raise
                else:
                    pause_s, self.refused_at, self.refusal = _AFTER_A_REFUSAL_S, now, str(error)
                if now - self._logged_at > _LOG_EVERY_S:
                    self._logged_at, has_logged = now, True
                    log.warning("Redis failed; trying until it works", error=str(error))
                if (stop or self.closed).wait(pause_s):
                    raise Stopped from None
            else:
                if has_logged:
                    log.info("Redis works again")
                return result
