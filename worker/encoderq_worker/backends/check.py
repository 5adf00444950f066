"""Holds a back end's answers against the CPU path's, and times it, before it may serve."""

import math
import time
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate, cycle
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from encoderq import wire
from encoderq_worker.backends.base import ALL_SLOTS, SLOTS, Backend, BatchOutput, PackedBatch
from encoderq_worker.backends.cpu.backend import CpuEncoder
from encoderq_worker.core.errors import StartupError
from encoderq_worker.core.memo import Memo
from encoderq_worker.core.types import TokenIds

# FP16 stays above 0.9999, BF16 above 0.999 and FP8 above 0.98. A wrong engine or an overflow lands
# far below.
MIN_COSINE = {"fp16": 0.999, "bf16": 0.99, "fp8": 0.97, "int8": 0.95}
# A classifier's few logits have no useful cosine. 0.08 moves a score by at most 0.02.
MAX_LOGIT_ERROR = {"fp16": 0.08, "bf16": 0.5, "fp8": 1.0, "int8": 1.0}
# After a bucket that takes this long, larger ones are not timed: no live request will wait for one.
_LONGEST_TIMED_S = 0.02
# The size of the smallest bucket.
_SHORTEST_PROBE = 32

PROBE_TEXTS = [
    "yes",
    "Where does the night train to Vienna leave from?",
    "Bees visit thousands of flowers for one spoon of honey, and tell each other the way. " * 5,
]


class Disagreement(StartupError):
    """A back end gives other answers than the CPU path."""


class Expected:
    """What the CPU path gives for a few probe texts."""

    def __init__(
        self, reference: CpuEncoder, probes: list[TokenIds], cache: Path | None = None
    ) -> None:
        """Compute it, or read it from `cache`. For a large model the CPU takes many seconds."""
        self.reference = reference
        self.probes = [
            *probes,
            *(ids[:_SHORTEST_PROBE] for ids in probes if len(ids) > _SHORTEST_PROBE),
        ]
        self.batch = _batch_of(self.probes, reference)
        self._memo = Memo(cache, "probes", reference.spec.fingerprint, self.batch.ids.tolist())
        stored = self._memo.read()
        self._is_cached = stored is not None
        self.pooled = self._compute() if stored is None else wire.array(stored)

    def compare(self, pooled: NDArray[Any], probes: list[int], what: str, precision: str) -> None:
        """Raise `Disagreement` unless these are the answers for the probes of these numbers."""
        compare = _compare_logits if self.reference.spec.scores_texts else _compare_vectors
        compare(pooled, self.pooled[probes], what, precision)

    def renew(self) -> bool:
        """Compute what came from the cache, since another release may have written that."""
        if was_cached := self._is_cached:
            self._is_cached, self.pooled = False, self._compute()
        return was_cached

    def _compute(self) -> NDArray[np.float32]:
        pooled = self.reference.forward(self.batch).pooled
        self._memo.write(wire.tensor(pooled))
        return pooled


def check_buckets(
    backend: Backend, buckets: list[int], expected: Expected, precision: str = "fp16"
) -> dict[int, float]:
    """Fill each bucket with copies of the probes and compare every one. Gives the buckets' seconds.

    Copies let a few texts on the CPU vouch for every row of the largest engine.
    """
    probes, reference = expected.probes, expected.reference
    seconds: dict[int, float] = {}
    for tokens in buckets:
        if not (chosen := _fill(list(map(len, probes)), tokens, backend.max_batch_size)):
            raise StartupError(f"--max-num-tokens must be {min(map(len, probes))} or more")
        batch = _batch_of([probes[index] for index in chosen], reference)
        slots = range(ALL_SLOTS if tokens <= backend.priority_num_tokens else SLOTS)
        for slot in slots:
            backend.forward_async(slot, batch)
        for slot in slots:
            pooled = backend.forward_sync(slot).pooled
            expected.compare(pooled, chosen, f"{tokens}-token engines", precision)
        is_timed = len(seconds) < 2 or max(seconds.values()) < _LONGEST_TIMED_S
        seconds[tokens] = min(_time(backend, batch) for _ in range(3)) if is_timed else math.inf
    return seconds


def check_prefixes(backend: Backend, expected: Expected, precision: str) -> None:
    """Run a probe twice in one batch, where the second takes its first half from the first."""
    probes = expected.probes
    fitting = [n for n, ids in enumerate(probes) if 2 * len(ids) <= backend.max_num_tokens]
    if not fitting or backend.max_batch_size < 2:
        return
    number = max(fitting, key=lambda n: len(probes[n]))
    ids, shared = probes[number], len(probes[number]) // 2
    batch = _batch_of([ids, ids[shared:]], expected.reference)
    backend.forward_async(0, replace(batch, prefixes=np.array([[0, 0], [0, shared]], np.int32)))
    expected.compare(backend.forward_sync(0).pooled, [number] * 2, "shared prefixes", precision)


def check_int8(backend: Backend, expected: Expected) -> None:
    backend.forward_async(0, expected.batch)
    probes = list(range(len(expected.probes)))
    expected.compare(backend.forward_sync(0).pooled, probes, "8-bit products", "int8")


def check_token_head(backend: Backend, probed: Expected, precision: str = "fp16") -> None:
    """Compare what the head for tokens gives for each probe. This also warms it."""
    reference = probed.reference
    for ids in probed.probes:
        batch = replace(PackedBatch.of([ids]), wants_head=True)
        backend.forward_async(0, batch)
        outputs = backend.forward_sync(0), reference.forward(batch)
        ours, expected = (_of_head(each, reference.spec.config["vocab_size"]) for each in outputs)
        # With one more entry, vectors that have no terms, or only faint ones, are alike.
        ours, expected = (np.append(each, 1)[None] for each in (ours, expected))
        _compare_vectors(ours, expected, "head's kernels", precision)


def cosines(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.float64]:
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.asarray((a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)))


def _batch_of(texts: list[TokenIds], reference: CpuEncoder) -> PackedBatch:
    batch = PackedBatch.of(texts)
    batch.normalize[:] = not reference.spec.scores_texts
    is_pooled_at_last = reference.spec.classifier_skips_id is not None
    return replace(batch, splits=np.diff(batch.offsets) - 1) if is_pooled_at_last else batch


def _of_head(output: BatchOutput, words: int) -> NDArray[Any]:
    if output.terms is None:
        return np.asarray(output.logits)
    (terms,) = output.terms
    return np.bincount(terms["index"], terms["value"], words)


def _compare_vectors(ours: NDArray[Any], expected: NDArray[Any], what: str, precision: str) -> None:
    if not (worst := cosines(ours, expected).min()) >= MIN_COSINE[precision]:
        _refuse(what, f"cosine {worst:.5f}")


def _compare_logits(ours: NDArray[Any], expected: NDArray[Any], what: str, precision: str) -> None:
    if not (worst := abs(ours - expected).max()) <= MAX_LOGIT_ERROR[precision]:
        _refuse(what, f"a logit is off by {worst:.3f}")


def _refuse(what: str, how: str) -> NoReturn:
    raise Disagreement(f"the {what} disagree with the CPU path ({how}), so they will not serve")


def _fill(lengths: list[int], tokens: int, most_texts: int) -> list[int]:
    """Which probes make up a batch: all in turn, or if that is too many texts, the longest."""
    fitting = [index for index in range(len(lengths)) if lengths[index] <= tokens]
    if fitting and sum(lengths[index] for index in fitting) * most_texts < tokens * len(fitting):
        fitting = [max(fitting, key=lengths.__getitem__)]
    chosen = [index for index, _ in zip(cycle(reversed(fitting)), range(most_texts))]
    return chosen[: bisect_right(list(accumulate(lengths[index] for index in chosen)), tokens)]


def _time(backend: Backend, batch: PackedBatch) -> float:
    start = time.perf_counter()
    backend.forward_async(0, batch)
    backend.forward_sync(0)
    return time.perf_counter() - start
