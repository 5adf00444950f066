"""Decides which weights stay on the GPU, under --gpu-weights-percent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.backends.gpu.steps import Step


def device_type(weight: NDArray[Any]) -> np.dtype[Any]:
    return np.dtype(np.float16) if weight.dtype.kind == "f" else weight.dtype


def device_bytes(*weights: NDArray[Any]) -> int:
    return sum(weight.size * device_type(weight).itemsize for weight in weights)


def place(steps: Sequence[Step], words: NDArray[Any], percent: float) -> tuple[bool, list[Step]]:
    """Whether the table of words stays on the host, and the steps whose weights do.

    The table goes first, because a batch reads only its own rows of it. The steps that follow it
    are spread evenly, so that each copy has as much work as possible to hide behind. Steps with no
    matrix stay: a copy of a few kilobytes would cost a wait and save nothing.
    """
    if percent >= 100:
        return False, []
    sizes = {
        step: device_bytes(*step.weights)
        for step in steps
        if any(weight.ndim > 1 for weight in step.weights)
    }
    total = sum(sizes.values())
    allowed = (total + device_bytes(words)) * percent / 100
    streamed, credit = [], 0.0
    for step, size in sizes.items():
        credit += size * allowed / total
        if credit >= size:
            credit -= size
        else:
            streamed.append(step)
    return True, streamed
