"""Tensor parallelism's processes. Rank 0 is the engine's, and has the others run what it runs.

If any rank ends, all do. Redis still has their requests.
"""

import os
import socket
import threading
import weakref
from dataclasses import replace
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import structlog

from encoderq_worker.backends import devices
from encoderq_worker.backends.base import PackedBatch
from encoderq_worker.core.channel import Channel
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import StartupError
from encoderq_worker.core.fork_server import ForkServer, Sockets
from encoderq_worker.core.process import collect_garbage
from encoderq_worker.core.threads import die, start_thread
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.network import Network
from encoderq_worker.models.sharding import shard
from encoderq_worker.models.spec import ModelSpec

if TYPE_CHECKING:
    from encoderq_worker.backends.cuda.backend import GpuBackend
    from encoderq_worker.backends.cuda.communicator import Communicator
    from encoderq_worker.backends.cuda.slot import Slot

log = structlog.get_logger()


class Ranks:
    """The other ranks, as rank 0 knows them."""

    def __init__(self, gpu: devices.Gpu) -> None:
        """Call it before CUDA is used or any thread is started, since it forks."""
        self._gpus = [gpu, *gpu.peers]
        self._forks = ForkServer(_run_rank, "rank")
        self._channels: list[Channel] = []
        self._lifelines: list[socket.socket] = []
        self._communicator: Communicator | None = None
        self._opened: SimpleQueue[str | None] = SimpleQueue()
        self._numbers = count()
        self._launching = threading.Lock()

    def open(self, spec: ModelSpec, ours: Network, config: WorkerConfig) -> "GpuBackend":
        """Have every rank load its shard of a model, and give the back end of `ours`."""
        from encoderq_worker.backends.cuda.backend import open_gpu

        number = next(self._numbers)
        communicator = self._communicator = self._communicator or self._start()
        self._tell("open", number, spec, config)
        backend = open_gpu(spec, ours, config, communicator)
        for _ in self._channels:
            if why := self._opened.get():
                raise StartupError(why)
        backend.start = partial(self._start_everywhere, communicator, number)
        weakref.finalize(backend, self._tell, "close", number).atexit = False
        return backend

    def opened(self, why_not: str | None) -> None:
        """A rank's answer to `open`."""
        self._opened.put(why_not)

    def _start(self) -> "Communicator":
        from encoderq_worker.backends.cuda.communicator import Communicator, new_id

        shares_gpu = len({gpu.uuid for gpu in self._gpus}) < len(self._gpus)
        unique_id = new_id(shares_gpu)
        for rank in range(1, len(self._gpus)):
            end, lifeline = self._forks.fork()
            self._lifelines.append(lifeline)
            self._channels.append(channel := Channel(end, "rank"))
            channel.remote.join(unique_id, rank, self._gpus, shares_gpu)
            start_thread("rank", partial(self._listen, channel, rank))
        return Communicator(unique_id, 0, len(self._gpus), shares_gpu)

    def _listen(self, channel: Channel, rank: int) -> None:
        channel.serve(self)
        die(f"rank {rank} has ended")

    def _start_everywhere(
        self, communicator: "Communicator", model: int, slot: "Slot", batch: PackedBatch
    ) -> None:
        with self._launching, communicator.in_order(slot.stream):
            self._tell("run", model, slot.number, replace(batch, wants_hidden=False))
            try:
                slot.start(batch)
            except Exception:  # noqa: BLE001 (the others have started it, and would wait for ever)
                die("rank 0 could not start a batch", exc_info=True)

    def _tell(self, method: str, *arguments: Any) -> None:
        for channel in self._channels:
            getattr(channel.remote, method)(*arguments)


class _Rank:
    """Its methods are what rank 0 calls. An error in any but `open` ends the process."""

    _communicator: "Communicator"

    def __init__(self, first: Ranks) -> None:
        self._first = first
        self._rank = self._ranks = 0
        self._backends: dict[int, GpuBackend] = {}

    def join(self, unique_id: object, rank: int, gpus: list[devices.Gpu], shares_gpu: bool) -> None:
        from encoderq_worker.backends.cuda.communicator import Communicator

        devices.pin(replace(gpus[rank], peers=tuple(gpus)))
        self._rank, self._ranks = rank, len(gpus)
        self._communicator = Communicator(unique_id, rank, len(gpus), shares_gpu)
        log.info("a rank has joined", rank=rank, gpu=gpus[rank].uuid, pid=os.getpid())

    def open(self, model: int, spec: ModelSpec, config: WorkerConfig) -> None:
        from encoderq_worker.backends.cuda.backend import open_gpu

        try:
            ours = shard(load_network(spec), self._rank, self._ranks)
            self._backends[model] = open_gpu(spec, ours, config, self._communicator)
        except StartupError as error:
            self._first.opened(f"rank {self._rank}: {error}")
        else:
            self._first.opened(None)

    def run(self, model: int, number: int, batch: PackedBatch) -> None:
        slot = self._backends[model].slots[number]
        # Rank 0 has the result of this slot's last batch, so ours is all but done.
        slot.stream.synchronize()
        with self._communicator.in_order(slot.stream):
            slot.start(batch)

    def close(self, model: int) -> None:
        from encoderq_worker.backends.cuda.calls import returning_memory

        with returning_memory():
            del self._backends[model]
            collect_garbage()


def _run_rank(ends: Sockets) -> None:
    def end_with_rank_0() -> None:
        """The main thread may be waiting within CUDA or NCCL by then."""
        ends[1].recv(1)
        os._exit(0)

    start_thread("lifeline", end_with_rank_0)
    channel = Channel(ends[0], "rank")
    channel.serve(_Rank(channel.remote))
