"""Measures an opened back end alone: no queue, and texts that are tokenised already.

Nothing else may use the back end meanwhile.
"""

import time
from dataclasses import replace
from typing import TypedDict

from encoderq_worker.backends.base import SLOTS, Backend, PackedBatch
from encoderq_worker.backends.cpu.backend import CpuBackend
from encoderq_worker.core.types import TokenIds


class OpTime(TypedDict):
    """The steps of one name in a pass. Times are in microseconds."""

    name: str
    #: Each step's time, in the order of the layers.
    each_us: list[float]
    total_us: float
    share: float
    #: One step's time by TensorRT's own profiler, for each of its layers. Empty for other steps.
    parts_us: dict[str, float]
    #: For a GEMM, the library that runs it, and each library's time when they were compared.
    library: str | None
    libraries_us: dict[str, float]


def full_batches(backend: Backend, texts: list[TokenIds]) -> list[PackedBatch]:
    """The texts in their order, in batches as full as the back end's limits allow."""
    groups: list[list[TokenIds]] = []
    free = 0
    for ids in texts:
        if len(ids) > free or len(groups[-1]) == backend.max_batch_size:
            groups.append([])
            free = backend.max_num_tokens
        groups[-1].append(ids)
        free -= len(ids)
    return [PackedBatch.of(group) for group in groups]


def tokens_per_s(
    backend: Backend, texts: list[TokenIds], seconds: float = 3.0, head: bool = False
) -> float:
    """Real tokens, from ids on the host to vectors on the host, with every slot kept busy.

    A third as long again goes first, untimed: a GPU is faster until it meets its power limit.
    With `head`, the model's token head runs too, and its output is brought to the host.
    """
    batches = [replace(batch, wants_head=head) for batch in full_batches(backend, texts)]
    _run(backend, batches, seconds / 3)
    return _run(backend, batches, seconds)


def profile(backend: Backend, texts: list[TokenIds]) -> list[OpTime]:
    """Where the time of the first full batch goes. Empty for the CPU, whose pass is one graph."""
    if isinstance(backend, CpuBackend):
        return []
    from encoderq_worker.backends.cuda import timing
    from encoderq_worker.backends.cuda.backend import GpuBackend

    if not isinstance(backend, GpuBackend):
        raise TypeError(f"the {backend.name} back end cannot be profiled")
    batch = full_batches(backend, texts[: backend.max_batch_size])[0]
    times: dict[str, list[float]] = {}
    for name, us in timing.time_steps(backend, batch):
        times.setdefault(name, []).append(us)
    gemms = timing.time_gemms(backend, batch)
    whole = sum(map(sum, times.values()))
    return [
        OpTime(
            name=name,
            each_us=each,
            total_us=sum(each),
            share=sum(each) / whole,
            parts_us=gemms[name][1] if name in gemms else {},
            library=gemms[name][0].library if name in gemms else None,
            libraries_us=gemms[name][0].microseconds if name in gemms else {},
        )
        for name, each in times.items()
    ]


def _run(backend: Backend, batches: list[PackedBatch], seconds: float) -> float:
    start, started, tokens = time.perf_counter(), 0, 0
    while started < SLOTS or time.perf_counter() - start < seconds:
        if started >= SLOTS:
            backend.forward_sync(started % SLOTS)
        batch = batches[started % len(batches)]
        backend.forward_async(started % SLOTS, batch)
        started += 1
        tokens += len(batch.ids)
    for slot in range(SLOTS):
        backend.forward_sync(slot)
    return tokens / (time.perf_counter() - start)
