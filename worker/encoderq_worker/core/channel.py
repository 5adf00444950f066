"""Messages between two of a worker's processes, over a socket pair that only they hold.

A message is a method call that gives no answer. Arrays cross in the messages too: a copy costs the
engine little, and a socket needs no space in /dev/shm and leaves nothing behind after a kill.
"""

import pickle
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from encoderq_worker.core.threads import start_thread

# Linux gives at most twice its net.core.wmem_max.
_BUFFER_BYTES = 4 << 20


class Channel:
    """One end. Calls arrive in the order in which they were made."""

    def __init__(self, end: socket.socket, name: str) -> None:
        end.setblocking(True)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._end = end
        self._lock = threading.Lock()
        self._backlog: SimpleQueue[memoryview | None] = SimpleQueue()
        self._unsent = 0
        self._sender = start_thread(f"{name}.send", self._send_backlog)
        self._incoming = open(end.fileno(), "rb", closefd=False)  # noqa: SIM115 (`serve` closes it)
        #: Stands for the object that the other end serves.
        self.remote: Any = _Remote(self)
        #: How many `serve` has made.
        self.calls = 0

    def serve(self, target: object) -> None:
        """Make the other end's calls on `target`, until that end's process has ended."""
        while call := self.receive():
            self.calls += 1
            getattr(target, call[0])(*call[1])
            del call  # its arrays must not wait for the next
        self._backlog.put(None)
        self._sender.join()
        with self._lock:
            self._incoming.close()
            self._end.close()

    def receive(self) -> Any:
        """Wait for a message. None means that the other end's process has ended."""
        try:
            return pickle.load(self._incoming)  # noqa: S301 (only our own process can write it)
        except (EOFError, pickle.UnpicklingError, ConnectionError):
            return None

    def send(self, message: object) -> None:
        """Send without waiting, so that a process that is slow or frozen holds up no other."""
        data = memoryview(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        with self._lock:
            if not self._unsent:
                try:
                    data = data[self._end.send(data, socket.MSG_DONTWAIT) :]
                except BlockingIOError:
                    pass
                except OSError:
                    return  # the other process has ended, as `serve` finds too
            if data:
                self._unsent += 1
                self._backlog.put(data)

    def _send_backlog(self) -> None:
        while data := self._backlog.get():
            with suppress(OSError):
                self._end.sendall(data)
            del data
            with self._lock:
                self._unsent -= 1


class _Remote:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __getattr__(self, method: str) -> Callable[..., None]:
        return lambda *arguments: self._channel.send((method, arguments))
