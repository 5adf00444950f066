"""Where a Redis's primary is, and this process's open connections to it."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import redis

from encoderq.redis_url import Address

# After SENTINEL FAILOVER the old primary takes writes for ten seconds more, and then drops them.
# No error tells of that, so the Sentinels are asked this often while connections are in use.
_ASK_EVERY_S = 0.5


class Sentinels:
    """Asks the Sentinels of one service for its primary."""

    def __init__(self, service: str, clients: list[list[Any]]) -> None:
        """Take, for each Sentinel, a redis-py client for each login that it may want."""
        self._service = service
        self._clients = clients

    def ask(self) -> Address:
        failure: redis.RedisError | None = None
        for logins in self._clients:
            try:
                if address := self._ask_one(logins):
                    return address[0].decode(), int(address[1])
                error = redis.RedisError(f"the Sentinels know no service {self._service!r}")
                failure = failure or error
            except redis.AuthenticationError:
                failure = failure or redis.AuthenticationError(
                    "the Sentinels refuse the login; add ?sentinel_password=... to the URL"
                )
            except redis.ResponseError as error:
                failure = failure or redis.RedisError(f"the URL must name Sentinels: {error}")
            except redis.RedisError as error:
                failure = redis.ConnectionError(f"no Sentinel names a primary: {error}")
            self.prefer_next()
        raise failure or redis.ConnectionError("there is no Sentinel")

    def prefer_next(self) -> None:
        self._clients = [*self._clients[1:], self._clients[0]]

    def close(self) -> None:
        for logins in self._clients:
            for client in logins:
                client.connection_pool.disconnect(inuse_connections=False)

    def _ask_one(self, logins: list[Any]) -> Any:
        question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        for client in logins[:-1]:
            with suppress(redis.AuthenticationError):
                return client.execute_command(*question)
        return logins[-1].execute_command(*question)


class Primary:
    """Tracks open connections, and closes all when one finds the server silent or demoted.

    Else each would have to find out for itself, and one that only listens never would. There is no
    lock for a fork to leave held.
    """

    def __init__(self, sentinels: Sentinels | None = None) -> None:
        self.sentinels = sentinels
        #: Rises whenever a connection breaks, after which Redis may have lost its latest writes.
        self.interruptions = 0
        #: Rises whenever all connections are closed.
        self.generation = 0
        self._pid = os.getpid()
        self._closers: dict[int, Callable[[], object]] = {}
        self._address: Address | None = None
        self._ask_at = 0.0

    def locate(self) -> Address | None:
        """The primary's address, if there are Sentinels. If none answers, the last known one."""
        if self.sentinels is None:
            return None
        try:
            address = self.sentinels.ask()
        except redis.RedisError:
            if self._address is None:
                raise
            return self._address
        finally:
            self._ask_at = time.monotonic() + _ASK_EVERY_S
        earlier, self._address = self._address, address
        if earlier not in (None, address):
            self.close_all()
        return address

    def follow(self) -> None:
        """Ask the Sentinels again if it is time, in a thread, so that no command waits for them."""
        if self.sentinels and self._address and (now := time.monotonic()) >= self._ask_at:
            self._ask_at = now + 10 * _ASK_EVERY_S
            with suppress(RuntimeError):  # Python is exiting
                threading.Thread(target=self.locate, name="encoderq.sentinel", daemon=True).start()

    def add(self, connection: object, close: Callable[[], object]) -> None:
        """Track a connection. `close` must work from any thread, and wake one that waits on it."""
        self._forget_the_parents()
        self._closers[id(connection)] = close

    def remove(self, connection: object) -> None:
        self._closers.pop(id(connection), None)

    def close_all(self) -> None:
        self._forget_the_parents()
        self.generation += 1
        self.interruptions += 1
        closers, self._closers = self._closers, {}
        for close in list(closers.values()):
            with suppress(OSError, RuntimeError):  # it is closed already, or its event loop is
                close()

    def _forget_the_parents(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._closers = os.getpid(), {}
