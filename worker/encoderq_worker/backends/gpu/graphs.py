"""CUDA graphs, so that a whole pass costs the host one launch."""

from bisect import bisect_left
from collections.abc import Callable

import cupy


class Graphs:
    """A pass, recorded for each of `sizes`, smallest first. A batch is padded to the next."""

    def __init__(
        self, stream: cupy.cuda.Stream, sizes: list[int], enqueue: Callable[[int], None]
    ) -> None:
        self._stream, self._sizes, self._graphs = stream, sizes, []
        with stream:
            for size in sizes:
                # Run once first: loading a kernel is not allowed during a capture.
                enqueue(size)
                stream.synchronize()
                stream.begin_capture()
                enqueue(size)
                self._graphs.append(stream.end_capture())
                self._graphs[-1].upload(stream)

    def padded(self, count: int) -> int:
        return self._sizes[bisect_left(self._sizes, count)]

    def launch(self, count: int) -> None:
        self._graphs[bisect_left(self._sizes, count)].launch(self._stream)
