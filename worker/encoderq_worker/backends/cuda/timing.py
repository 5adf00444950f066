"""Times each step of a pass, with CUDA events and with the library's own profiler."""

import statistics
from collections import defaultdict
from itertools import pairwise

import cupy

from encoderq_worker.backends.base import PackedBatch
from encoderq_worker.backends.cuda.backend import GpuBackend
from encoderq_worker.backends.cuda.gemm.autotuner import Choice
from encoderq_worker.backends.cuda.slot import Buffers
from encoderq_worker.backends.cuda.steps import Gemm

_REPEATS = 5
# Python launches steps more slowly than a GPU runs short ones. So this many whole passes go first,
# and the timed steps queue up behind them.
_HEAD_START = 16


def time_steps(backend: GpuBackend, batch: PackedBatch) -> list[tuple[str, float]]:
    """Each step's name and median microseconds, in order. No batch may be in flight."""
    slot = backend.slots[0]
    passes = []
    for _ in range(_REPEATS):
        for _ in range(_HEAD_START):
            slot.start(batch)
        with slot.stream:
            passes.append(_time_pass(backend, slot.buffers(slot.bucket_of(batch))))
        slot.finish()
    return [
        (runs[0][0], statistics.median(us for _, us in runs)) for runs in zip(*passes, strict=True)
    ]


def time_gemms(
    backend: GpuBackend, batch: PackedBatch
) -> dict[str, tuple[Choice, dict[str, float]]]:
    """For each kind of GEMM: who won, and the median microseconds of TensorRT's layers."""
    slot = backend.slots[0]
    slot.start(batch)
    buffers = slot.buffers(slot.bucket_of(batch))
    choices: dict[str, Choice] = {}
    seen: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with slot.stream:
        for step, weights in backend.weights.each(0):
            if isinstance(step, Gemm):
                problem, operands = backend.gemm_of(step, buffers, weights)
                choices[step.name] = backend.autotuner.choices[problem]
                for part, us in (
                    backend.autotuner.kernel(problem, operands).profile(operands).items()
                ):
                    seen[step.name][part].append(us)
            backend.launch_step(step, buffers, weights)
    slot.finish()
    return {
        name: (choice, {part: statistics.median(times) for part, times in seen[name].items()})
        for name, choice in choices.items()
    }


def _time_pass(backend: GpuBackend, buffers: Buffers) -> list[tuple[str, float]]:
    marks: list[tuple[str, cupy.cuda.Event]] = []

    def mark(name: str) -> None:
        marks.append((name, cupy.cuda.Event()))
        marks[-1][1].record()

    mark("")
    backend.forward(buffers, mark)
    marks[-1][1].synchronize()
    return [
        (name, 1000 * cupy.cuda.get_elapsed_time(start, end))
        for (_, start), (name, end) in pairwise(marks)
    ]
