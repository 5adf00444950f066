"""Messages between two of a worker's processes, over a socket pair that only they hold.

A message is a method call that gives no answer. Arrays cross in the messages too: a copy costs the
engine little, and a socket needs no space in /dev/shm and leaves nothing behind after a kill.
"""

import io
import pickle
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from encoderq_worker.core.threads import start_thread

# Linux gives at most twice its net.core.wmem_max.
_SEND_BUFFER_BYTES = 4 << 20
_READ_BYTES = 1 << 18
# Before each message.
_SIZE = struct.Struct("Q")


class Channel:
    """One end. Any thread may send, and one at a time may receive. Messages keep their order."""

    def __init__(self, end: socket.socket, name: str) -> None:
        end.setblocking(True)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._end = end
        self._lock = threading.Lock()
        self._backlog: SimpleQueue[memoryview | None] = SimpleQueue()
        self._unsent = 0
        self._sender = start_thread(f"{name}.send", self._send_backlog)
        self._piece, self._partial = memoryview(bytearray(_READ_BYTES)), bytearray()
        self._arrived: deque[Any] = deque()
        #: Stands for the object that the other end serves.
        self.remote: Any = _Remote(self)
        #: How many the other end has made.
        self.calls = 0

    def fileno(self) -> int:
        return self._end.fileno()

    def serve(self, target: object) -> None:
        """Make the other end's calls on `target`, until that end's process has ended."""
        self._make_calls(target)
        while self._read(0):
            self._make_calls(target)
        self.close()

    def serve_arrived(self, target: object) -> bool:
        """Make the calls that have arrived whole. Give False if the other process has ended."""
        with suppress(BlockingIOError):
            while not self._arrived:
                if not self._read(socket.MSG_DONTWAIT):
                    return False
        self._make_calls(target)
        return True

    def receive(self) -> Any:
        """Wait for a message. None means that the other end's process has ended."""
        while not self._arrived:
            if not self._read(0):
                return None
        return self._arrived.popleft()

    def send(self, message: object) -> None:
        """Send without waiting, so that a process that is slow or frozen holds up no other."""
        file = io.BytesIO()
        file.seek(_SIZE.size)
        pickle.dump(message, file, pickle.HIGHEST_PROTOCOL)
        data = file.getbuffer()
        _SIZE.pack_into(data, 0, len(data))
        with self._lock:
            if not self._unsent:
                try:
                    data = data[self._end.send(data, socket.MSG_DONTWAIT) :]
                except BlockingIOError:
                    pass
                except OSError:
                    return  # the other process has ended, as reading finds too
            if data:
                self._unsent += 1
                self._backlog.put(data)

    def close(self) -> None:
        """Call it once the other end's process has ended."""
        self._backlog.put(None)
        self._sender.join()
        with self._lock:
            self._end.close()

    def _read(self, flags: int) -> int:
        try:
            count = self._end.recv_into(self._piece, 0, flags)
        except ConnectionError:
            return 0
        unread = self._partial
        unread += self._piece[:count]
        while len(unread) >= _SIZE.size and len(unread) >= (size := _SIZE.unpack_from(unread)[0]):
            # Only our own process can have written it.
            self._arrived.append(pickle.loads(memoryview(unread)[_SIZE.size : size]))  # noqa: S301
            del unread[:size]
        return count

    def _make_calls(self, target: object) -> None:
        while self._arrived:
            method, arguments = self._arrived.popleft()
            self.calls += 1
            getattr(target, method)(*arguments)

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
