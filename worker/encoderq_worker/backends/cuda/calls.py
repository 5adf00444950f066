"""Helpers around a back end's calls to CUDA: errors, memory, profiling ranges and waiting."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

import cupy
from cupy.cuda import nvtx, runtime

from encoderq_worker.backends.base import EngineLost
from encoderq_worker.core.errors import StartupError
from encoderq_worker.core.threads import start_thread


def used_memory_bytes() -> int:
    """The memory in use on the whole device, by any process."""
    free, total = runtime.memGetInfo()
    return int(total - free)


@contextmanager
def opening(memory_flags: str) -> Iterator[None]:
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise StartupError(f"{error} Free some GPU memory, or lower {memory_flags}") from error
    except runtime.CUDARuntimeError as error:
        raise StartupError(
            f"CUDA failed: {error}. The GPU path needs a driver for CUDA 13 (580 or later); "
            "--backend cpu needs none"
        ) from error


@contextmanager
def nvtx_range(name: str) -> Iterator[None]:
    """Shows in NVIDIA's profilers, and costs next to nothing without one."""
    nvtx.RangePush(name)
    try:
        yield
    finally:
        nvtx.RangePop()


@contextmanager
def call(name: str) -> Iterator[None]:
    try:
        with nvtx_range(name):
            yield
    except runtime.CUDARuntimeError:
        # After a fault in a kernel, every later CUDA call of the process fails too.
        try:
            runtime.deviceSynchronize()
        except runtime.CUDARuntimeError as error:
            raise EngineLost(f"the CUDA context is lost: {error}") from error
        raise


class Watcher:
    """Calls back when the GPU reaches an event, from a daemon thread that no exit waits for."""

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
