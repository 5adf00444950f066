"""One model's engine: its back end, its executor, and the thread that steps it."""

import threading
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from encoderq_worker.backends.base import Backend
from encoderq_worker.backends.seq2seq.base import DecoderBackend
from encoderq_worker.core.inbox import Inbox
from encoderq_worker.core.threads import start_thread
from encoderq_worker.engine.admission import CapacityScheduler
from encoderq_worker.engine.base import Message
from encoderq_worker.engine.executor import Executor
from encoderq_worker.engine.generation.executor import GenerationExecutor
from encoderq_worker.engine.micro_batch import LaneActivity
from encoderq_worker.engine.request import EngineOutput

_numbers = count()


class EngineInfo(NamedTuple):
    """What a front end must know of an engine."""

    precision: str
    max_batch_size: int
    max_num_tokens: int
    #: Small requests may be joined into one of up to this many tokens, which fits any batch.
    group_num_tokens: int
    #: Tells it from any earlier engine of the same name, whose requests may still be on their way.
    number: int = 0


class EngineCore:
    def __init__(
        self,
        backend: Backend | DecoderBackend,
        max_reply_bytes: int,
        activity: LaneActivity,
        inbox: Inbox[Message] | None = None,
    ) -> None:
        self.backend = backend
        self._inbox, self._activity = inbox, activity
        self._is_removed = False
        self._thread: threading.Thread | None = None
        capacity = CapacityScheduler(2 * backend.max_batch_size, 2 * max_reply_bytes)
        self.executor: Executor | GenerationExecutor
        if isinstance(backend, DecoderBackend):
            self.executor = GenerationExecutor(backend, capacity, activity=activity, inbox=inbox)
            grouped = 0
        else:
            self.executor = Executor(backend, capacity, activity=activity, inbox=inbox)
            grouped = backend.capped_num_tokens
        limits = backend.max_batch_size, backend.max_num_tokens, grouped
        self.info = EngineInfo(backend.precision, *limits, next(_numbers))

    @property
    def is_on_gpu(self) -> bool:
        return self.backend.name != "cpu"

    def start(
        self, name: str, deliver: Callable[[list[EngineOutput]], None], stop: threading.Event
    ) -> None:
        def run() -> None:
            while not (stop.is_set() or self._is_removed):
                if outputs := self.executor.step():
                    deliver(outputs)

        self.executor.step(sleep_s=0)  # or the time since loading would pass for a hung step
        self._thread = start_thread(f"{name}.engine", run)

    def remove(self) -> None:
        """End its thread, whatever it holds, while the worker goes on."""
        self._is_removed = True
        self.executor.submit([])
        if self._thread:
            self._thread.join()
        self._activity.busy_with_live.discard(self.executor)
        if self._inbox:
            self._inbox.close()

    def wait_until_stopped(self) -> None:
        """Wait, so that no batch is launched while Python shuts down; but not for a hung one."""
        if self._thread:
            self._thread.join(timeout=1)

    def stats(self) -> dict[str, Any]:
        """The engine's part of a model's report. Its counts run from the worker's start."""
        backend, iterations = self.backend, self.executor.iterations
        return {
            "backend": backend.name,
            "device": backend.device,
            "precision": backend.precision,
            "memory_bytes": backend.memory_bytes(),
            "max_num_tokens": backend.max_num_tokens,
            "batches": iterations.count,
            "texts": iterations.texts,
            "tokens": iterations.tokens,
            "busy_s": iterations.busy_s,
        }
