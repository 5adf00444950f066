import socket
import threading
from types import SimpleNamespace

import pytest

from encoderq_worker.core.channel import Channel
from encoderq_worker.core.inbox import ChannelSelector, Inbox
from encoderq_worker.core.threads import start_thread


@pytest.mark.parametrize("new_inbox", [Inbox, ChannelSelector().new_inbox])
def test_a_taker_that_waits_misses_no_put(new_inbox):
    there, back = new_inbox(), new_inbox()

    def echo():
        for _ in range(2000):
            back.put(*there.take(None))

    start_thread("echo", echo)
    for number in range(2000):
        there.put(number)
        assert back.take(60) == [number]
    assert (back.is_empty(), back.take(), back.take(0.001)) == (True, [], [])


def test_the_taker_makes_a_channels_calls_until_it_is_removed():
    selector, (near, far) = ChannelSelector(), socket.socketpair()
    inbox, sender, receiver = selector.new_inbox(), Channel(near, "near"), Channel(far, "far")
    target = SimpleNamespace(take=lambda data: inbox.put((len(data), threading.current_thread())))
    sender.remote.take(bytes(30_000_000))
    start_thread("add", lambda: selector.add(receiver, target))
    assert inbox.take(60) == [(30_000_000, threading.current_thread())]
    sender.remote.take(b"")
    assert not inbox.is_empty()
    sender.remote.take(b"late")
    selector.remove(receiver)
    assert [size for size, _ in inbox.take()] == [0]
