"""The way of one model's requests in one lane, from Redis and back. `Pipeline.start` has it all."""

import threading

from encoderq.keys import Lane
from encoderq_worker.broker.streams import Claim
from encoderq_worker.core.threads import start_thread
from encoderq_worker.frontend.consumer import Consumer
from encoderq_worker.frontend.context import FrontendContext
from encoderq_worker.frontend.prefetch import PrefetchLimiter
from encoderq_worker.frontend.preprocessor import Preprocessor
from encoderq_worker.frontend.protocols.base import Protocols
from encoderq_worker.frontend.protocols.celery.canvas_app import CanvasApp
from encoderq_worker.frontend.protocols.celery.protocol import CeleryProtocol
from encoderq_worker.frontend.protocols.celery.workflows import Workflows
from encoderq_worker.frontend.protocols.native import NativeProtocol
from encoderq_worker.frontend.request import Request
from encoderq_worker.frontend.writer import ResultWriter
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.tokenization.tokenizer import Tokenizer

_THREADS_FOR_LARGE_REQUESTS = 3


class Pipeline:
    """Each lane has its own, so that no live request queues behind bulk ones."""

    def __init__(
        self,
        context: FrontendContext,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        canvas_app: CanvasApp,
        stopping: threading.Event,
        *,
        lane: Lane,
        frontends: int,
    ) -> None:
        """Set it up. `frontends` is the number of those that serve the lane."""
        self.model = spec.name
        #: Set when nothing more is to be claimed.
        self.stopping = stopping
        self._name = f"{spec.name}.{lane}"
        self._context, self._lane = context, lane
        self._removed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._engine = engine = context.engines[spec.name]
        self._receiver: threading.Thread | None = None

        texts, tokens = engine.info.max_batch_size, engine.info.max_num_tokens
        if "generate" in spec.tasks:
            # Texts stay for many steps, so it takes more of them to keep every slot busy.
            tokens = max(tokens, texts * spec.max_tokens // 4)
        limiter = PrefetchLimiter(texts, tokens, spec.takes_audio, frontends)
        settings = spec, context.config, engine.info.precision
        protocols = Protocols(NativeProtocol(*settings), CeleryProtocol(*settings))
        self.consumer = Consumer(context, spec.name, lane, protocols, limiter, self.stopping)
        self._preprocessor = Preprocessor(tokenizer, context.config.max_reply_bytes)
        self._workflows = Workflows(canvas_app, context.broker, engine.ended[lane])
        self._writer = ResultWriter(
            context, protocols, engine.ended[lane], limiter, self._workflows
        )

    @property
    def is_receiving(self) -> bool:
        return self._receiver is not None and self._receiver.is_alive()

    def start(self) -> None:
        """Start a thread for each part of a request's way. Each step takes a batch of requests."""

        def receive() -> None:
            for claim in self.consumer.claims():  # 1. Claim entries from Redis.
                self.submit(claim)

        def receive_large() -> None:
            while prepared := self._preprocessor.tokenize_large():  # 3, for large requests.
                self._engine.submit(prepared)

        def reply() -> None:
            self._writer.connect()
            while not (self._context.broker.closed.is_set() or self._removed.is_set()):
                self._writer.write(self._writer.wait_for_ended())  # 6. Reply, and delete the entry.

        parts = [("workflows", lambda: self._workflows.run(self._removed)), ("reply", reply)]
        parts += [("tokenize", receive_large)] * _THREADS_FOR_LARGE_REQUESTS
        self._threads = [start_thread(f"{self._name}.{name}", run) for name, run in parts]
        self._receiver = start_thread(f"{self._name}.receive", receive)

    def submit(self, claim: Claim) -> None:
        requests = self.consumer.parse(claim)  # 2. Parse and check them.
        for prepared in self._preprocessor.tokenize(requests):  # 3. Tokenise.
            self._engine.submit(prepared)  # The engine 4. schedules a batch, and 5. runs it.

    def remove(self) -> list[Request]:
        """End its threads while the front end goes on, and give the requests that it still held."""
        self.stopping.set()
        if self._receiver:
            self._receiver.join()
        self.consumer.close()
        self._removed.set()
        self._workflows.follow({})
        self._engine.ended[self._lane].put([])
        for request in self._held():
            request.has_ended = True  # so that it is tokenised no further
        self._preprocessor.close()
        for thread in self._threads:
            thread.join()
        return self._held()

    def _held(self) -> list[Request]:
        held = self._context.in_flight.snapshot()
        return [each for each in held if (each.model, each.lane) == (self.model, self._lane)]
