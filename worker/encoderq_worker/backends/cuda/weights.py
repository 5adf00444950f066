"""Holds a model's weights: on the GPU, or in pinned host memory, from where they stream."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from encoderq_worker.backends.base import ALL_SLOTS
from encoderq_worker.backends.cuda import pinned
from encoderq_worker.backends.cuda.loader import Loader, starts, unpack
from encoderq_worker.backends.cuda.steps import Gemm, Step
from encoderq_worker.models.network import Network
from encoderq_worker.models.weights import Matrix, TensorRef


def device_bytes(*weights: Matrix) -> int:
    return sum(weight.nbytes for weight in weights)


def place(
    steps: Sequence[Step], token_embeddings: Matrix, percent: float
) -> tuple[bool, list[Step]]:
    """Whether the table of words stays on the host, and the steps whose weights do.

    The table goes first, because a batch reads only its own rows of it. The steps that follow it
    are spread evenly, so that each copy has as much work as possible to hide behind. Steps with no
    matrix stay: a copy of a few kilobytes would cost a wait and save nothing.
    """
    if percent >= 100:
        return False, []
    sizes = {step: device_bytes(*step.weights) for step in steps if isinstance(step, Gemm)}
    total = sum(sizes.values())
    allowed = (total + device_bytes(token_embeddings)) * percent / 100
    streamed, credit = list[Step](), 0.0
    for step, size in sizes.items():
        credit += size * allowed / total
        if credit >= size:
            credit -= size
        else:
            streamed.append(step)
    return True, streamed


# Copies run this many steps ahead of the work: one layer of a BERT.
_STEPS_AHEAD = 4


class DeviceWeights:
    """Holds a network's weights for the GPU. They are whole once the loader has finished."""

    def __init__(
        self,
        network: Network,
        steps: Sequence[Step],
        half: np.dtype[Any],
        loader: Loader,
        percent: float = 100,
    ) -> None:
        upload = loader.upload
        table = network.embeddings.token_embeddings.astype(half)
        self.embeddings_on_host, streamed = place(steps, table, percent)
        self._steps = steps
        #: The arguments of the embedding kernel.
        self.embeddings = {**vars(network.embeddings), "token_embeddings": table}
        for name, part in self.embeddings.items():
            if part is table and self.embeddings_on_host:
                block = _pack([table], pinned.empty((table.nbytes,), np.uint8))
                (self.embeddings[name],) = unpack([table], pinned.seen_from_device(block))
            elif isinstance(part, TensorRef | np.ndarray):
                dtype = np.float16 if name in ("gain", "bias") else half
                (self.embeddings[name],) = upload([part.astype(dtype)])
        tables = {id(table): table for step in steps for table in step.tables}
        shared = {key: upload([each.astype(np.float16)])[0] for key, each in tables.items()}
        resident = [step for step in steps if step not in streamed]
        self._resident = {
            step: [*upload(step.weights), *(shared[id(table)] for table in step.tables)]
            for step in resident
        }
        self._blocks = [
            _pack(step.weights, pinned.empty((starts(step.weights)[-1],), np.uint8))
            for step in streamed
        ]
        # Slots run at once and at different layers, so each has its own copies.
        largest = max(map(len, self._blocks), default=0)
        self._landings = cupy.empty((ALL_SLOTS, _STEPS_AHEAD, largest), np.uint8)
        self._copiers = [cupy.cuda.Stream(non_blocking=True) for _ in range(ALL_SLOTS)]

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
            yield step, unpack(step.weights, landing)
            fetch_next(landing)


def _pack(weights: Sequence[Matrix], block: NDArray[np.uint8]) -> NDArray[np.uint8]:
    for weight, start in zip(weights, starts(weights), strict=False):
        out: NDArray[Any] = block[start : start + weight.nbytes].view(weight.dtype)
        if isinstance(weight, TensorRef):
            weight.read_into(out)
        else:
            out.reshape(weight.shape)[:] = weight
    return block
