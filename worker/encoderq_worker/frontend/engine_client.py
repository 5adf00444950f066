"""The front end's side of a model's engine. Only plain data passes between the two."""

import threading
import time
from collections.abc import Iterable
from queue import SimpleQueue
from typing import Any

from encoderq.keys import LANES
from encoderq_worker.backends.base import Backend
from encoderq_worker.backends.seq2seq.base import DecoderBackend
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import RequestFailure
from encoderq_worker.engine.admission import CapacityScheduler
from encoderq_worker.engine.executor import Executor
from encoderq_worker.engine.generation.executor import GenerationExecutor
from encoderq_worker.engine.micro_batch import LaneActivity
from encoderq_worker.engine.request import EngineOutput, EngineRequest, Stage
from encoderq_worker.frontend.request import Request

#: A request with the engine's input for it, or with why it has none.
Prepared = tuple[Request, EngineRequest | RequestFailure]


class EngineClient:
    """Submits requests to the engine, and puts each in `ended` exactly once, however it ends."""

    def __init__(
        self, backend: Backend | DecoderBackend, config: WorkerConfig, activity: LaneActivity
    ) -> None:
        self._backend = backend
        capacity = CapacityScheduler(2 * backend.max_batch_size, 2 * config.max_reply_bytes)
        self.executor = (
            GenerationExecutor(backend, capacity, activity=activity)
            if isinstance(backend, DecoderBackend)
            else Executor(backend, capacity, activity=activity)
        )
        #: For each lane, the requests that wait for their reply to be written.
        self.ended = {lane: SimpleQueue[list[Request]]() for lane in LANES}
        self._submitted: dict[int, Request] = {}
        # A cancel can come while its request is being tokenised.
        self._lock = threading.Lock()

    def submit(self, prepared: list[Prepared]) -> None:
        """Hand requests to the engine, except those that have failed or been aborted meanwhile."""
        inputs = []
        with self._lock:
            for request, made in prepared:
                if isinstance(made, RequestFailure):
                    self._end_early([request], made)
                elif not request.has_ended:
                    self._submitted[request.key] = request
                    inputs.append(made)
            self.executor.submit(inputs)

    def abort(self, requests: list[Request], reason: RequestFailure) -> None:
        """End requests wherever they are. It does nothing to one that has ended."""
        with self._lock:
            self.executor.terminate([each.key for each in requests], reason)
            self._end_early([each for each in requests if each.key not in self._submitted], reason)

    def process_outputs(self, outputs: list[EngineOutput]) -> None:
        ended = []
        with self._lock:
            for output in outputs:
                ended.append(request := self._submitted.pop(output.key))
                request.output = output
                request.end(output.failure)
        self._put(ended)

    def progress(self, request: Request) -> tuple[Stage, float]:
        """A request's stage, and when it was first launched, or 0."""
        if request.has_ended:
            return Stage.ENDED, request.output.started_at
        return self.executor.progress(request.key)

    def stats(self) -> dict[str, Any]:
        """The engine's part of a model's report. Its counts run from the worker's start."""
        backend, iterations = self._backend, self.executor.iterations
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

    def _end_early(self, requests: Iterable[Request], reason: RequestFailure) -> None:
        ended = [request for request in requests if not request.has_ended]
        for request in ended:
            request.output = EngineOutput(request.key, reason, [], {}, ended_at=time.monotonic())
            request.end(reason)
        self._put(ended)

    def _put(self, ended: list[Request]) -> None:
        for lane, queue in self.ended.items():
            if its := [request for request in ended if request.lane == lane]:
                queue.put(its)
