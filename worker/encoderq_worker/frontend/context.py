"""What all the models and lanes of one worker share."""

import os
from dataclasses import dataclass, field

from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.engine.request import Stage
from encoderq_worker.frontend.cancel_follower import CancelFollower
from encoderq_worker.frontend.engine_client import EngineClient
from encoderq_worker.frontend.in_flight import InFlightRequests, IsolationLock
from encoderq_worker.frontend.request import Request


class Observer:
    """Is told what becomes of requests, for statistics, Celery events or traces.

    The methods run in the pipeline's own threads, so they must be quick and do no I/O.
    """

    def resumed(self, requests: list[Request]) -> None:
        """Note requests that we have claimed, and that some worker had claimed before."""

    def delayed(self, requests: list[Request]) -> None:
        """Note Celery tasks that we have put back until their `eta`."""

    def answered(self, requests: list[Request]) -> None:
        """Note requests whose outcomes we have committed."""


@dataclass
class WorkerContext:
    config: WorkerConfig
    #: The Celery node's name.
    name: str
    broker: Broker
    in_flight: InFlightRequests
    cancels: CancelFollower
    #: Where Celery's results go.
    result_database: int
    isolation: IsolationLock = field(default_factory=IsolationLock)
    observers: list[Observer] = field(default_factory=list)
    #: By model, as each is loaded.
    engines: dict[str, EngineClient] = field(default_factory=dict)
    # A worker that starts again under the same name must not pass for the owner of its old leases.
    _life: str = field(default_factory=lambda: os.urandom(4).hex())

    @property
    def consumer_name(self) -> str:
        """Our name in the consumer group. Its form tells claim.lua that we show `Liveness`."""
        return f"{self.name}:alive-{self._life}"

    def progress(self, request: Request) -> tuple[Stage, float]:
        return self.engines[request.model].progress(request)
