"""One model's way from Redis and back: intake, preparer, executor, finisher."""

import threading
from typing import Any

from encoderq.keys import LANES, Lane
from encoderq_worker.backends.base import Backend
from encoderq_worker.backends.seq2seq.base import DecoderBackend
from encoderq_worker.core.threads import start_thread
from encoderq_worker.engine.admission import CapacityScheduler
from encoderq_worker.engine.executor import Executor
from encoderq_worker.engine.generation.executor import GenerationExecutor
from encoderq_worker.engine.micro_batch import Traffic
from encoderq_worker.engine.request import Request
from encoderq_worker.frontend.consumer import Consumer
from encoderq_worker.frontend.context import WorkerContext
from encoderq_worker.frontend.in_flight import PrefetchLimiter
from encoderq_worker.frontend.preprocessor import Preprocessor
from encoderq_worker.frontend.protocols.base import RequestProtocol
from encoderq_worker.frontend.protocols.celery.protocol import CeleryProtocol
from encoderq_worker.frontend.protocols.celery.workflows import Workflows
from encoderq_worker.frontend.protocols.native import NativeProtocol
from encoderq_worker.frontend.writer import ResultWriter
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.tokenization.tokenizer import Tokenizer


class LaneStages:
    """The stages that each lane has for itself, so that no live request queues behind bulk ones."""

    def __init__(self, pipeline: "Pipeline", lane: Lane, canvas_app: Any) -> None:
        context, backend, spec = pipeline.context, pipeline.backend, pipeline.spec
        self._context = context
        self._name = f"{spec.name}.{lane}"
        settings = spec, context.config, backend.precision
        both: list[RequestProtocol] = [NativeProtocol(*settings), CeleryProtocol(*settings)]
        protocols = {protocol.stream(lane): protocol for protocol in both}
        tokens = backend.max_num_tokens
        if "generate" in spec.tasks:
            # Texts stay for many steps, so it takes more of them to keep every slot busy.
            tokens = max(tokens, backend.max_batch_size * spec.max_tokens // 4)
        self._limiter = PrefetchLimiter(backend.max_batch_size, tokens, spec.takes_audio)
        self._intake = Consumer(
            context, spec.name, lane, protocols, self._limiter, pipeline.stopping, self._accept
        )
        self._preparer = Preprocessor(
            self._name, pipeline.tokenizer, pipeline.executor, context.config.max_reply_bytes
        )
        self._workflows = Workflows(canvas_app, context.broker)
        self.finisher = ResultWriter(context, protocols, self._workflows, self._release)

    def start(self) -> threading.Thread:
        """Gives the thread that claims."""
        start_thread(f"{self._name}.workflows", self._workflows.run)
        start_thread(f"{self._name}.finish", self.finisher.run)
        return start_thread(f"{self._name}.intake", self._intake.run)

    def _accept(self, to_run: list[Request], ended: list[Request]) -> None:
        if ended:
            self.finisher.put(ended)
        self._preparer.prepare(to_run)

    def _release(self, done: list[Request]) -> None:
        self._context.in_flight.remove(done)
        self._limiter.give_back(done)


class Pipeline:
    def __init__(
        self,
        context: WorkerContext,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        backend: Backend | DecoderBackend,
        traffic: Traffic,
        canvas_app: Any,
    ) -> None:
        self.context = context
        self.spec = spec
        self.tokenizer = tokenizer
        self.backend = backend
        #: Set when nothing more is to be claimed.
        self.stopping = threading.Event()
        capacity = CapacityScheduler(2 * backend.max_batch_size, 2 * context.config.max_reply_bytes)
        self.executor = (
            GenerationExecutor(backend, capacity, self._deliver, traffic=traffic)
            if isinstance(backend, DecoderBackend)
            else Executor(backend, capacity, self._deliver, traffic=traffic)
        )
        self._lanes = {lane: LaneStages(self, lane, canvas_app) for lane in LANES}
        self._executing: threading.Thread | None = None

    def start(self) -> list[threading.Thread]:
        """Gives the threads that claim."""
        self.executor.step(sleep_s=0)
        self._executing = start_thread(f"{self.spec.name}.executor", self._execute)
        return [stages.start() for stages in self._lanes.values()]

    def wait_until_stopped(self) -> None:
        """So that no batch is launched while Python shuts down. A hung one is not waited for."""
        if self._executing:
            self._executing.join(timeout=1)

    def _execute(self) -> None:
        while not self.context.broker.closed.is_set():
            self.executor.step()

    def _deliver(self, requests: list[Request]) -> None:
        for lane, stages in self._lanes.items():
            if ended := [request for request in requests if request.lane == lane]:
                stages.finisher.put(ended)
