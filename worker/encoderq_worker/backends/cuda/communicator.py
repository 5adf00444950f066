"""NCCL's all-reduce between the ranks of one worker, as a step of their CUDA graphs."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

import cupy
import numpy as np

from encoderq_worker.core.errors import StartupError

# With these, capturing a graph asks nothing of the other ranks.
_SETTINGS = {"NCCL_RUNTIME_CONNECT": "0", "NCCL_GRAPH_REGISTER": "0"}
# 2.30, the first that lets ranks share a GPU.
_SHARES_GPU_FROM = 23_000


def new_id(shares_gpu: bool) -> object:
    """What all ranks must be given, to find each other."""
    from cupy.cuda import nccl

    try:
        _configure(shares_gpu)
        if shares_gpu and nccl.get_version() < _SHARES_GPU_FROM:
            raise StartupError("two ranks on one GPU need NCCL 2.30 or later")
        return nccl.get_unique_id()
    except (ImportError, AttributeError, RuntimeError) as error:
        raise StartupError(
            f"NCCL cannot be used ({error}); install encoderq's tensor-parallel extra"
        ) from error


def _configure(shares_gpu: bool) -> None:
    os.environ.update(_SETTINGS | ({"NCCL_MULTI_RANK_GPU_ENABLE": "1"} if shares_gpu else {}))
    # Its ranks meet over a socket, which no other machine should reach.
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


class Communicator:
    """All models of a rank share it. Every rank must launch the same graphs in the same order."""

    def __init__(self, unique_id: object, rank: int, ranks: int, shares_gpu: bool) -> None:
        """Wait until all ranks have come."""
        from cupy.cuda import nccl

        _configure(shares_gpu)
        self._nccl = nccl
        try:
            self._peers = nccl.NcclCommunicator(ranks, unique_id, rank)
        except nccl.NcclError as error:
            raise StartupError(f"NCCL could not join the ranks: {error}") from error
        # It is never destroyed, which at the exit would wait for ranks that may be gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._peers))
        self._last: cupy.cuda.Event | None = None

    def all_reduce(self, values: cupy.ndarray) -> None:
        """Sum in place. Outside a capture it does nothing: each rank warms up at its own pace."""
        nccl, stream, place = self._nccl, cupy.cuda.get_current_stream(), values.data.ptr
        if stream.is_capturing():
            kind = nccl.NCCL_BFLOAT16 if values.dtype == np.uint16 else nccl.NCCL_FLOAT16
            self._peers.allReduce(place, place, values.size, kind, nccl.NCCL_SUM, stream.ptr)

    @contextmanager
    def in_order(self, stream: cupy.cuda.Stream) -> Iterator[None]:
        """Around a launch. Two passes at once could each wait for the other, on different ranks."""
        if self._last:
            stream.wait_event(self._last)
        yield
        self._last = stream.record(cupy.cuda.Event(disable_timing=True))
