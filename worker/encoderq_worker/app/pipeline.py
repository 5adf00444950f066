"""One model's way from Redis and back. `Pipeline.start` has all of it, in order."""

import threading
from functools import partial
from typing import NamedTuple

from encoderq.keys import Lane
from encoderq_worker.backends.base import Backend
from encoderq_worker.backends.seq2seq.base import DecoderBackend
from encoderq_worker.core.threads import start_thread
from encoderq_worker.frontend.consumer import Consumer
from encoderq_worker.frontend.context import WorkerContext
from encoderq_worker.frontend.in_flight import PrefetchLimiter
from encoderq_worker.frontend.preprocessor import Preprocessor
from encoderq_worker.frontend.protocols.base import RequestProtocol
from encoderq_worker.frontend.protocols.celery.canvas_app import CanvasApp
from encoderq_worker.frontend.protocols.celery.protocol import CeleryProtocol
from encoderq_worker.frontend.protocols.celery.workflows import Workflows
from encoderq_worker.frontend.protocols.native import NativeProtocol
from encoderq_worker.frontend.writer import ResultWriter
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.tokenization.tokenizer import Tokenizer

_THREADS_FOR_LARGE_REQUESTS = 3


class _LaneStages(NamedTuple):
    """The stages that each lane has for itself, so that no live request queues behind bulk ones."""

    consumer: Consumer
    preprocessor: Preprocessor
    writer: ResultWriter
    workflows: Workflows


class Pipeline:
    """Serves one model, whose engine must be in `context.engines`."""

    def __init__(
        self,
        context: WorkerContext,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        backend: Backend | DecoderBackend,
        canvas_app: CanvasApp,
    ) -> None:
        self.spec = spec
        #: Set when nothing more is to be claimed.
        self.stopping = threading.Event()
        self._closed = context.broker.closed
        self._engine = context.engines[spec.name]
        self._running: threading.Thread | None = None

        tokens = backend.max_num_tokens
        if "generate" in spec.tasks:
            # Texts stay for many steps, so it takes more of them to keep every slot busy.
            tokens = max(tokens, backend.max_batch_size * spec.max_tokens // 4)
        self._lanes: dict[Lane, _LaneStages] = {}
        for lane, ended in self._engine.ended.items():
            settings = spec, context.config, backend.precision
            both: list[RequestProtocol] = [NativeProtocol(*settings), CeleryProtocol(*settings)]
            protocols = {protocol.stream(lane): protocol for protocol in both}
            limiter = PrefetchLimiter(backend.max_batch_size, tokens, spec.takes_audio)
            workflows = Workflows(canvas_app, context.broker, ended)
            self._lanes[lane] = _LaneStages(
                Consumer(context, spec.name, lane, protocols, limiter, self.stopping),
                Preprocessor(tokenizer, context.config.max_reply_bytes),
                ResultWriter(context, protocols, ended, limiter, workflows),
                workflows,
            )

    def start(self) -> list[threading.Thread]:  # noqa: C901 (one function, on purpose)
        """Start a thread for each part of a request's way, and give those that claim.

        Each step takes a batch of requests. Lanes meet only in the engine.
        """
        engine, name = self._engine, self.spec.name

        def receive(lane: _LaneStages) -> None:
            for claim in lane.consumer.claims():  # 1. Claim entries from Redis.
                requests = lane.consumer.parse(claim)  # 2. Parse and check them.
                for prepared in lane.preprocessor.tokenize(requests):  # 3. Tokenise.
                    engine.submit(prepared)

        def receive_large(lane: _LaneStages) -> None:
            while True:
                engine.submit(lane.preprocessor.tokenize_large())  # 3, for large requests.

        def run() -> None:
            while not self._closed.is_set():
                outputs = engine.executor.step()  # 4. Schedule a batch, and 5. run it.
                engine.process_outputs(outputs)

        def reply(lane: _LaneStages) -> None:
            lane.writer.connect()
            while not self._closed.is_set():
                lane.writer.write(lane.writer.wait_for_ended())  # 6. Reply, and delete the entry.

        engine.executor.step(sleep_s=0)  # or the time since loading would pass for a hung step
        self._running, claimers = start_thread(f"{name}.engine", run), []
        for key, lane in self._lanes.items():
            start_thread(f"{name}.{key}.workflows", lane.workflows.run)
            start_thread(f"{name}.{key}.reply", partial(reply, lane))
            for _ in range(_THREADS_FOR_LARGE_REQUESTS):
                start_thread(f"{name}.{key}.tokenize", partial(receive_large, lane))
            claimers.append(start_thread(f"{name}.{key}.receive", partial(receive, lane)))
        return claimers

    def wait_until_stopped(self) -> None:
        """Wait, so that no batch is launched while Python shuts down; but not for a hung one."""
        if self._running:
            self._running.join(timeout=1)
