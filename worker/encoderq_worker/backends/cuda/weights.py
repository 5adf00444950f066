"""Holds a model's weights: on the GPU, or in pinned host memory, from where they stream."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from encoderq_worker.backends.base import ALL_SLOTS
from encoderq_worker.backends.cuda import pinned
from encoderq_worker.backends.cuda.steps import Step
from encoderq_worker.models.network import Network


def device_type(weight: NDArray[Any]) -> np.dtype[Any]:
    return np.dtype(np.float16) if weight.dtype.kind == "f" else weight.dtype


def device_bytes(*weights: NDArray[Any]) -> int:
    return sum(weight.size * device_type(weight).itemsize for weight in weights)


def place(
    steps: Sequence[Step], token_embeddings: NDArray[Any], percent: float
) -> tuple[bool, list[Step]]:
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
    allowed = (total + device_bytes(token_embeddings)) * percent / 100
    streamed, credit = [], 0.0
    for step, size in sizes.items():
        credit += size * allowed / total
        if credit >= size:
            credit -= size
        else:
            streamed.append(step)
    return True, streamed


# Copies run this many steps ahead of the work: one layer of a BERT.
_STEPS_AHEAD = 4
_ALIGNMENT = 256


class DeviceWeights:
    def __init__(self, network: Network, steps: Sequence[Step], percent: float) -> None:
        embeddings_on_host, streamed = place(steps, network.embeddings.token_embeddings, percent)
        self._steps = steps
        self.embeddings_on_host = embeddings_on_host
        #: The arguments of the embedding kernel.
        self.embeddings = network.embedding_arguments
        for name, part in network.embedding_arguments.items():
            if name == "token_embeddings" and embeddings_on_host:
                table = pinned.empty(part.shape, device_type(part))
                table[:] = part
                self.embeddings[name] = pinned.seen_from_device(table)
            elif isinstance(part, np.ndarray):
                (self.embeddings[name],) = upload([part])
        tables = {id(table): table for step in steps for table in step.tables}
        shared = dict(zip(tables, upload(list(tables.values())), strict=True))
        self._resident = {
            step: [*upload(step.weights), *(shared[id(table)] for table in step.tables)]
            for step in steps
            if step not in streamed
        }
        self._blocks = [
            _pack(step.weights, pinned.empty((_starts(step.weights)[-1],), np.uint8))
            for step in streamed
        ]
        # Slots run at once and at different layers, so each has its own copies.
        largest = max(map(len, self._blocks), default=0)
        self._landings = cupy.empty((ALL_SLOTS, _STEPS_AHEAD, largest), np.uint8)
        self._copiers = [cupy.cuda.Stream(non_blocking=True) for _ in range(ALL_SLOTS)]
        runtime.deviceSynchronize()

    def each(self, slot: int) -> Iterator[tuple[Step, list[cupy.ndarray]]]:
        """Give each step with its weights. Launch it on the current stream before the next."""
        stream, copier = cupy.cuda.get_current_stream(), self._copiers[slot]
        waiting = deque(self._blocks)
        under_way: deque[tuple[cupy.ndarray, cupy.cuda.Event]] = deque()

        def fetch_next(landing: cupy.ndarray) -> None:
            if waiting:
                # What was launched so far may still read this memory.
                copier.wait_event(stream.record())
                pinned.copy(landing.data.ptr, waiting.popleft(), copier, up=True)
                under_way.append((landing, copier.record()))

        for landing in self._landings[slot]:
            fetch_next(landing)
        for step in self._steps:
            if step in self._resident:
                yield step, self._resident[step]
                continue
            landing, arrived = under_way.popleft()
            stream.wait_event(arrived)
            yield step, _unpack(step.weights, landing)
            fetch_next(landing)


def _starts(weights: Sequence[NDArray[Any]]) -> list[int]:
    """Where each weight starts in the one block that holds them all, and where the block ends."""
    return [0, *accumulate(-(-device_bytes(w) // _ALIGNMENT) * _ALIGNMENT for w in weights)]


def _pack(weights: Sequence[NDArray[Any]], block: NDArray[np.uint8]) -> NDArray[np.uint8]:
    for weight, start in zip(weights, _starts(weights), strict=False):
        np.ndarray(weight.shape, device_type(weight), block, start)[:] = weight
    return block


def _unpack(weights: Sequence[NDArray[Any]], block: cupy.ndarray) -> list[cupy.ndarray]:
    return [
        cupy.ndarray(weight.shape, device_type(weight), block.data + start)
        for weight, start in zip(weights, _starts(weights), strict=False)
    ]


def upload(weights: Sequence[NDArray[Any]]) -> list[cupy.ndarray]:
    if not weights:
        return []
    block = cupy.empty(_starts(weights)[-1], np.uint8)
    block.set(_pack(weights, np.zeros(len(block), np.uint8)))
    return _unpack(weights, block)
