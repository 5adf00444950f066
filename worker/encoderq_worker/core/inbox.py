"""Queues that one thread takes from, and that other threads or other processes fill."""

import select
import socket
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from encoderq_worker.core.channel import Channel

T = TypeVar("T")


class Inbox(Generic[T]):
    """Any thread may put, and one takes."""

    def __init__(self) -> None:
        self._items: SimpleQueue[T] = SimpleQueue()

    def put(self, item: T) -> None:
        self._items.put(item)

    def is_empty(self) -> bool:
        return self._items.empty()

    def close(self) -> None:
        """Call it once its reader has ended."""

    def take(self, timeout_s: float | None = 0) -> list[T]:
        """Give all that it holds. If that is nothing, wait so long for more."""
        items = []
        if timeout_s != 0:
            with suppress(Empty):
                items.append(self._items.get(timeout=timeout_s))
        return items + [self._items.get() for _ in range(self._items.qsize())]


class ChannelSelector:
    """Channels whose calls fill inboxes. Whichever thread looks into such an inbox makes the calls.

    So a message wakes the thread that it is for. With a thread between the two, a query would wait
    twice to be woken, and twice for the GIL.
    """

    def __init__(self) -> None:
        # By descriptor: each channel, with what its calls are made on.
        self._served: dict[int, tuple[Channel, object]] = {}
        self.inboxes: set[_SelectingInbox[Any]] = set()
        self._lock = threading.Lock()

    def new_inbox(self) -> Inbox[Any]:
        self.inboxes.add(inbox := _SelectingInbox[Any](self))
        return inbox

    def add(self, channel: Channel, target: object) -> None:
        with self._lock:
            self._served[channel.fileno()] = channel, target
        for inbox in self.inboxes.copy():
            inbox.wake()

    def remove(self, channel: Channel) -> None:
        """None of its calls is made after this."""
        with self._lock:
            self._served.pop(channel.fileno(), None)

    def select(self, wake_up: socket.socket, timeout_s: float | None) -> list[int]:
        """Wait until this socket or a channel can be read, and give the descriptors that can."""
        poll = select.poll()
        for descriptor in (wake_up.fileno(), *self._served.copy()):
            poll.register(descriptor, select.POLLIN)
        return [each for each, _ in poll.poll(timeout_s and timeout_s * 1000)]

    def serve(self, descriptor: int) -> None:
        with self._lock:
            if (served := self._served.get(descriptor)) and not served[0].serve_arrived(served[1]):
                del self._served[descriptor]


class _SelectingInbox(Inbox[T]):
    def __init__(self, selector: ChannelSelector) -> None:
        super().__init__()
        self._selector = selector
        self._waker, self._wake_up = socket.socketpair()
        self._is_waiting = False

    def put(self, item: T) -> None:
        super().put(item)
        self.wake()

    def close(self) -> None:
        self._selector.inboxes.discard(self)
        self._waker.close()
        self._wake_up.close()

    def wake(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            with suppress(OSError):  # it has just been closed
                self._waker.send(b".")

    def is_empty(self) -> bool:
        self._serve(0)
        return super().is_empty()

    def take(self, timeout_s: float | None = 0) -> list[T]:
        give_up = time.monotonic() + (timeout_s or 0)
        self._serve(timeout_s)
        while super().is_empty() and (timeout_s is None or time.monotonic() < give_up):
            self._serve(timeout_s and max(give_up - time.monotonic(), 0))
        return super().take()

    def _serve(self, timeout_s: float | None) -> None:
        self._is_waiting = timeout_s != 0
        ready = self._selector.select(self._wake_up, timeout_s if super().is_empty() else 0)
        self._is_waiting = False
        for descriptor in ready:
            if descriptor == self._wake_up.fileno():
                self._wake_up.recv(1024)
            else:
                self._selector.serve(descriptor)
