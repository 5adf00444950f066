"""The twins, with their large work shared among the cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from encoderq_kernels import decoder_twins
from encoderq_kernels.twins import Floats, Ints

# Fewer multiplications than this are done before another thread has woken.
_LEAST_SHARE = 2_000_000


class ThreadedTwins:
    """BLAS's own threads spin, which made a step 20 times slower where the cores were shared."""

    def __init__(self, give_way: Callable[[], None]) -> None:
        """`give_way` is called before each large op, and may wait for other work on the cores."""
        self._give_way = give_way
        threadpool_limits(1, "blas")
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        self._cores = usable or os.cpu_count() or 1
        self._threads = ThreadPoolExecutor(self._cores, thread_name_prefix="decoder.cpu")

    def __getattr__(self, name: str) -> Any:
        return getattr(decoder_twins, name)

    def project(
        self, x: Floats, weight: Floats, bias: Floats | None, out: Floats, **options: Any
    ) -> None:
        def columns(part: slice) -> None:
            shift = None if bias is None else bias[part]
            decoder_twins.project(x, weight[part], shift, out[:, part], **options)

        self._share(columns, len(weight), len(x) * weight.size)

    def attend_texts(
        self, offsets: Ints, qkv: Floats, heads: int, bias: Floats | None, out: Floats
    ) -> None:
        inputs, outputs = qkv.reshape(len(qkv), 3, heads, -1), out.reshape(len(out), heads, -1)

        def some_heads(numbers: range, part: slice) -> None:
            for head in numbers[part]:
                own = None if bias is None else bias[head, None]
                rows = inputs[:, :, head].reshape(len(qkv), -1)
                decoder_twins.attend_texts(offsets, rows, 1, own, outputs[:, head])

        # The longest op by far, so large heads go in rounds, between which it can give way.
        work = int(np.square(np.diff(offsets)).sum()) * outputs.shape[2]
        at_once = self._cores if work >= _LEAST_SHARE else heads
        for first in range(0, heads, at_once):
            numbers = range(heads)[first : first + at_once]
            self._share(partial(some_heads, numbers), len(numbers), len(numbers) * work)

    def _share(self, do: Callable[[slice], None], size: int, multiplications: int) -> None:
        def quietly(part: slice) -> None:
            with np.errstate(all="ignore"):
                do(part)

        self._give_way()
        count = min(self._cores, size, multiplications // _LEAST_SHARE)
        if count < 2:
            do(slice(0, size))
        else:
            edges = [size * number // count for number in range(count + 1)]
            list(self._threads.map(quietly, [slice(*pair) for pair in pairwise(edges)]))
