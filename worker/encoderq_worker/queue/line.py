"""One thread's own connection to Redis, for the calls that every request waits for.

redis-py's pool, retries and packing took a fifth of a worker's Python, and gave up the GIL several
times in each call.
"""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis

from encoderq.links import checked

Word = bytes | str | int
Command = Sequence[Word]

# Servers and firewalls close idle connections, which is no outage.
_TRUSTED_S = 0.5


class Line:
    def __init__(self, client: Any) -> None:
        """It has the settings of this redis-py client, and connects at first use."""
        pool = client.connection_pool
        self._connection = pool.connection_class(**pool.connection_kwargs)
        self._used_at = 0.0
        #: How often it has connected.
        self.openings = 0
        #: The server's run id, which changes with a restart or a failover.
        self.server = b""

    def open(self) -> None:
        """Connect, unless it is connected. `server` then holds for the next command."""
        connection = self._connection
        if connection.is_connected and time.monotonic() - self._used_at > _TRUSTED_S:
            with suppress(redis.ConnectionError):
                if connection.can_read():
                    connection.disconnect()
        if not connection.is_connected:
            (info,) = self._send([("INFO", "server")])
            found = re.search(rb"run_id:(\w+)", info) if isinstance(info, bytes) else None
            self.openings += 1
            self.server = found[1] if found else b""
        self._used_at = time.monotonic()

    def ask(self, *command: Word) -> Any:
        return checked(self._exchange([command]))[0]

    def run(self, script: Any, keys: Command, arguments: Command) -> Any:
        """As calling a script of `Link.script` does."""
        return self.run_after([], script, keys, arguments)[-1]

    def run_after(
        self, commands: list[Command], script: Any, keys: Command, arguments: Command
    ) -> list[Any]:
        """Gives the answers of `commands` and then the script's, in one round trip."""
        rest = (len(keys), *keys, *arguments)
        *answers, last = self._exchange([*commands, ("EVALSHA", script.sha, *rest)])
        checked(answers)
        if isinstance(last, redis.exceptions.NoScriptError):
            (last,) = self._send([("EVAL", script.script, *rest)])
        return checked([*answers, last])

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
        connection = self._connection
        try:
            connection.send_packed_command([_pack(commands)], check_health=False)
            answers = [connection.read_answer() for _ in commands]
        except BaseException:
            connection.disconnect()
            raise
        self._used_at = time.monotonic()
        return answers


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
