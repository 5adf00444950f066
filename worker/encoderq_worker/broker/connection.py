"""The worker's connections to Redis, which wait out whatever Redis does."""

import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import redis
import structlog

from encoderq.connection import RedisTarget, lua
from encoderq.redis_url import BadUrl, without_secrets
from encoderq.retries import Retries, is_outage
from encoderq.transport import checked
from encoderq_worker.core.errors import StartupError
from encoderq_worker.core.threads import Stopped, start_thread

log = structlog.get_logger()

T = TypeVar("T")

_AFTER_A_REFUSAL_S = 0.2
_LOG_EVERY_S = 10.0


class Broker:
    """The worker's Redis: a pool of connections, its Lua scripts, and the rule for retrying."""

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
        """The Lua script of this name, which loads itself again after a flush of Redis's cache."""
        return self.redis.register_script(lua("encoderq_worker.broker", name))

    def retry_forever(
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

    def repeat(
        self,
        name: str,
        chore: Callable[[], None],
        every_s: float,
        stop: threading.Event | None = None,
    ) -> threading.Thread:
        """Start a thread that does a chore now and again, until `stop` or else `closed` is set."""

        def run() -> None:
            while True:
                self.retry_forever(chore, stop)
                if (stop or self.closed).wait(every_s):
                    return

        return start_thread(name, run)


Word = bytes | str | int
Command = Sequence[Word]

# Servers and firewalls close idle connections, which is no outage.
_TRUSTED_S = 0.5
# The least and the most of `bytes_a_call`, and about what Redis's scripts get through in a second.
_BYTES_A_CALL, _BYTES_A_SECOND = (256 << 10, 4 << 20), 1e9


class DedicatedConnection:
    """One thread's own connection, for the calls that every request waits for.

    redis-py's pool, retries and packing cost a fifth of a worker's Python, and give up the GIL.
    """

    def __init__(self, client: Any) -> None:
        """Take the settings of a redis-py client. It connects at first use."""
        pool = client.connection_pool
        self._connection = pool.connection_class(**pool.connection_kwargs)
        self._used_at = 0.0
        self._round_trip_s = math.inf
        #: How often it has connected.
        self.openings = 0
        #: The server's run id, which changes with a restart or a failover.
        self.server = b""

    @property
    def bytes_a_call(self) -> int:
        """How much a call should carry: as much as keeps Redis busy for about one round trip.

        Live requests wait for all that Redis does, and a distant one needs large calls to keep up.
        """
        least, most = _BYTES_A_CALL
        return round(min(max(self._round_trip_s * _BYTES_A_SECOND, least), most))

    def open(self) -> None:
        """Connect, unless it is connected. `server` then holds for the next command."""
        connection = self._connection
        if time.monotonic() - self._used_at > _TRUSTED_S and connection.is_connected:
            with suppress(redis.ConnectionError):
                if connection.can_read():
                    connection.disconnect()
        if not connection.is_connected:
            self._round_trip_s = math.inf
            (info,) = self._send([("INFO", "server")])
            found = re.search(rb"run_id:(\w+)", info) if isinstance(info, bytes) else None
            self.openings += 1
            self.server = found[1] if found else b""

    def execute(self, *command: Word) -> Any:
        return checked(self._exchange([command]))[0]

    def run(self, script: Any, keys: Command, arguments: Command) -> Any:
        """Call a script of `Broker.script`, and give its answer."""
        return self.run_after([], script, keys, arguments)[-1]

    def run_after(
        self, commands: list[Command], script: Any, keys: Command, arguments: Command
    ) -> list[Any]:
        """Gives the answers of `commands` and then the script's, in one round trip.

        Only the script's error is raised. Another is given, since the script has run all the same.
        """
        rest = (len(keys), *keys, *arguments)
        *answers, last = self._exchange([*commands, ("EVALSHA", script.sha, *rest)])
        if isinstance(last, redis.exceptions.NoScriptError):
            (last,) = self._send([("EVAL", script.script, *rest)])
        return [*answers, *checked([last])]

    def run_between(
        self, before: list[Command], script: Any, keys: Command, arguments: Command, after: Command
    ) -> Any:
        """Gives the script's answer, from one transaction. The script is not loaded if missing."""
        call = ("EVALSHA", script.sha, len(keys), *keys, *arguments)
        queued = checked(self._exchange([("MULTI",), *before, call, after, ("EXEC",)]))
        return checked(queued[-1])[-2]

    def _exchange(self, commands: list[Command]) -> list[Any]:
        self.open()
        return self._send(commands)

    def _send(self, commands: list[Command]) -> list[Any]:
        connection, sent_at = self._connection, time.monotonic()
        try:
            connection.send_all(commands)
            answers = [connection.read_answer() for _ in commands]
        except BaseException:
            connection.disconnect()
            raise
        self._used_at = time.monotonic()
        self._round_trip_s = min(self._round_trip_s, self._used_at - sent_at)
        return answers
