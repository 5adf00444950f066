"""Holds a back end's answers against the CPU path's, and times it, before it may serve."""

import time
from bisect import bisect_right
from itertools import accumulate, cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.backends.base import SLOTS, Backend, PackedBatch
from encoderq_worker.backends.cpu import CpuEncoder
from encoderq_worker.errors import StartupError
from encoderq_worker.request import TokenIds

# FP16 stays above 0.9999, and FP8 above 0.98. A wrong engine or an overflow lands far below.
MIN_COSINE = {"fp16": 0.999, "fp8": 0.97}
_ADVICE = {
    "fp16": "The model may overflow FP16; --backend cpu runs it",
    "fp8": "FP8 may be too coarse for this model; use --precision fp16",
}

PROBE_TEXTS = [
    "yes",
    "Where does the night train to Vienna leave from?",
    "Bees visit thousands of flowers for one spoon of honey, and tell each other the way. " * 5,
]


def check_buckets(
    backend: Backend,
    buckets: list[int],
    reference: CpuEncoder,
    probes: list[TokenIds],
    precision: str = "fp16",
) -> dict[int, float]:
    """Fill each bucket with copies of `probes` and compare every one. Gives each bucket's seconds.

    Copies let a few texts on the CPU vouch for every row of the largest engine.
    """
    probes = [ids[: buckets[0]] for ids in probes] + probes
    expected = reference.forward(PackedBatch.of(probes)).pooled
    seconds = {}
    for tokens in buckets:
        chosen = _fill(list(map(len, probes)), tokens, backend.max_batch_size)
        batch = PackedBatch.of([probes[index] for index in chosen])
        for slot in range(SLOTS):
            backend.forward_async(slot, batch)
        for slot in range(SLOTS):
            worst = cosines(backend.forward_sync(slot).pooled, expected[chosen]).min()
            if not worst >= MIN_COSINE[precision]:
                raise StartupError(
                    f"the {tokens}-token engines disagree with the CPU path (cosine {worst:.5f}), "
                    f"so they will not serve. {_ADVICE[precision]}"
                )
        seconds[tokens] = min(_time(backend, batch) for _ in range(3))
    return seconds


def cosines(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.float64]:
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.asarray((a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)))


def _fill(lengths: list[int], tokens: int, most_texts: int) -> list[int]:
    """Which probes make up a batch: all in turn, or if that is too many texts, the longest."""
    fitting = [index for index in range(len(lengths)) if lengths[index] <= tokens]
    if sum(lengths[index] for index in fitting) * most_texts < tokens * len(fitting):
        fitting = [max(fitting, key=lengths.__getitem__)]
    chosen = [index for index, _ in zip(cycle(reversed(fitting)), range(most_texts))]
    return chosen[: bisect_right(list(accumulate(lengths[index] for index in chosen)), tokens)]


def _time(backend: Backend, batch: PackedBatch) -> float:
    start = time.perf_counter()
    backend.forward_async(0, batch)
    backend.forward_sync(0)
    return time.perf_counter() - start
