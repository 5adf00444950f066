import socket
from types import SimpleNamespace

import numpy as np

from encoderq_worker.core.channel import Channel
from encoderq_worker.core.errors import not_finite
from encoderq_worker.core.threads import start_thread


def test_calls_wait_for_no_reader_and_arrive_whole_and_in_order_until_one_is_cut_off():
    near, far = socket.socketpair()
    sender, got = Channel(near, "near"), []
    arrays = [np.arange(size) for size in (3, 3_000_000, 0, 5, 100_000)]
    for array in arrays:
        sender.remote.take(array, not_finite(7))

    def take(array, failure):
        got.append((array, failure.code, failure.index))
        if len(got) == len(arrays):
            sender.remote.take(arrays[1], failure)
            near.shutdown(socket.SHUT_RDWR)

    Channel(far, "far").serve(SimpleNamespace(take=take))
    start_thread("near", lambda: sender.serve(None)).join()
    sender.remote.take("this goes nowhere, and raises nothing")
    for array, (copy, *failure) in zip(arrays, got, strict=True):
        assert np.array_equal(array, copy)
        assert failure == ["engine_error", 7]
