"""Helpers around a back end's calls to CUDA: errors, memory, profiling ranges and waiting."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue

import cupy
from cupy.cuda import nvtx, runtime

from encoderq_worker.backends.base import EngineLost
from encoderq_worker.core.errors import StartupError
from encoderq_worker.core.threads import start_thread

# cudaErrorMemoryAllocation
_OUT_OF_MEMORY = 2


def used_memory_bytes() -> int:
    """The memory in use on the whole device, by any process."""
    free, total = runtime.memGetInfo()
    return int(total - free)


def finish_uploads() -> None:
    """Not for the whole device, which CUDA forbids while another thread captures a graph."""
    cupy.cuda.Stream.null.synchronize()
    cupy.cuda.get_current_stream().synchronize()


@contextmanager
def returning_memory() -> Iterator[None]:
    """Around dropping a back end. CuPy's pools would keep its memory from other programs."""
    runtime.deviceSynchronize()
    yield
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()


@contextmanager
def opening(memory_flags: str) -> Iterator[None]:
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise StartupError(f"{error} Free some GPU memory, or lower {memory_flags}") from error
    except runtime.CUDARuntimeError as error:
        if error.status == _OUT_OF_MEMORY:
            raise StartupError(f"{error}. Free some memory, or lower {memory_flags}") from error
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


_Watched = SimpleQueue[tuple[cupy.cuda.Event, Callable[[], None]] | None]


class Watcher:
    """Calls back when the GPU reaches an event, from a daemon thread that ends with this object."""

    def __init__(self, name: str) -> None:
        self._events = _Watched()
        start_thread(name, partial(_watch, self._events))
        weakref.finalize(self, self._events.put, None)

    def watch(self, stream: cupy.cuda.Stream, callback: Callable[[], None]) -> None:
        self._events.put((stream.record(), callback))


def _watch(events: _Watched) -> None:
    while watched := events.get():
        # The batch's `forward_sync` meets the same error.
        with suppress(runtime.CUDARuntimeError):
            watched[0].synchronize()
        watched[1]()
        del watched  # or its callback would keep the back end alive
