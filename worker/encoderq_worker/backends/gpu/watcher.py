"""Tells when the GPU has reached a point, so that the executor need not wait there itself."""

from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

import cupy

from encoderq_worker.threads import start_thread


class Watcher:
    """Its thread is a daemon: Python's exit would wait for a pool's, on a hung GPU too."""

    def __init__(self, name: str) -> None:
        self._events: SimpleQueue[tuple[cupy.cuda.Event, Callable[[], None]]] = SimpleQueue()
        start_thread(name, self._run)

    def watch(self, stream: cupy.cuda.Stream, callback: Callable[[], None]) -> None:
        self._events.put((stream.record(), callback))

    def _run(self) -> None:
        while True:
            event, callback = self._events.get()
            # The batch's `forward_sync` meets the same error.
            with suppress(cupy.cuda.runtime.CUDARuntimeError):
                event.synchronize()
            callback()
