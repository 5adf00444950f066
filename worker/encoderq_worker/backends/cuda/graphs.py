"""CUDA graphs, so that a pass costs one launch, and the sizes that batches are padded to."""

from bisect import bisect_left
from collections.abc import Callable

import cupy

_SMALLEST = 32
# Below this a pass takes about as long whatever its size.
_FINE_FROM = 512


def token_buckets(max_num_tokens: int, fine: bool = False) -> list[int]:
    """Powers of two, and if `fine`, three more between each pair, so that little is padding."""
    sizes = [_SMALLEST << shift for shift in range(max_num_tokens.bit_length())]
    if fine:
        sizes += [size * part // 4 for size in sizes if size >= _FINE_FROM for part in (5, 6, 7)]
    return [*sorted(size for size in sizes if size < max_num_tokens), max_num_tokens]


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
