"""One thread's own connection to Redis, for the two calls that every request waits for.

redis-py's pool, retries and packing took a fifth of a worker's Python, and gave up the GIL several
times in each call.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis

from encoderq.connection import unpooled

Word = bytes | str | int
Command = Sequence[Word]

# Servers and firewalls close idle connections, which is no outage.
_TRUSTED_S = 0.5


class Line:
    def __init__(self, client: Any) -> None:
        self._connection = unpooled(client)
        self._used_at = 0.0

    def run(self, script: Any, keys: Command, arguments: Command) -> Any:
        """As calling a script of `Link.script` does."""
        return self.run_after([], script, keys, arguments)[-1]

    def run_after(
        self, commands: list[Command], script: Any, keys: Command, arguments: Command
    ) -> list[Any]:
        """Gives the answers of `commands` and then the script's, in one round trip."""
        rest = (len(keys), *keys, *arguments)
        *answers, last = self._exchange([*commands, ("EVALSHA", script.sha, *rest)])
        _raise_any(answers)
        if isinstance(last, redis.exceptions.NoScriptError):
            (last,) = self._exchange([("EVAL", script.script, *rest)])
        _raise_any([last])
        return [*answers, last]

    def run_between(
        self, before: list[Command], script: Any, keys: Command, arguments: Command, after: Command
    ) -> Any:
        """Gives the script's answer, from one transaction. The script is not loaded if missing."""
        call = ("EVALSHA", script.sha, len(keys), *keys, *arguments)
        queued = self._exchange([("MULTI",), *before, call, after, ("EXEC",)])
        _raise_any(queued)
        _raise_any(answers := queued[-1])
        return answers[-2]

    def _exchange(self, commands: list[Command]) -> list[Any]:
        connection = self._connection
        if time.monotonic() - self._used_at > _TRUSTED_S and not self._is_sound():
            connection.disconnect()
        try:
            connection.send_packed_command([_pack(commands)], check_health=False)
            answers = [self._read() for _ in commands]
        except BaseException:
            connection.disconnect()
            raise
        self._used_at = time.monotonic()
        return answers

    def _is_sound(self) -> bool:
        with suppress(redis.ConnectionError):
            return self._connection.is_connected and not self._connection.can_read()
        return False

    def _read(self) -> Any:
        try:
            return self._connection.read_response()
        except redis.ResponseError as error:
            return error


def _raise_any(answers: list[Any]) -> None:
    for answer in answers:
        if isinstance(answer, redis.ResponseError):
            raise answer


def _pack(commands: list[Command]) -> bytes:
    """It copies a reply's body once. hiredis does it three times."""
    parts = []
    for command in commands:
        parts.append(b"*%d" % len(command))
        for word in command:
            data = word if isinstance(word, bytes) else str(word).encode()
            parts += (b"$%d" % len(data), data)
    parts.append(b"")
    return b"\r\n".join(parts)
