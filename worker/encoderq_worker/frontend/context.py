"""Those who are told what became of requests: statistics, Celery events and traces."""

import os
from dataclasses import dataclass, field
from typing import Protocol

from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.engine.request import Request
from encoderq_worker.frontend.cancel_follower import CancelFollower
from encoderq_worker.frontend.in_flight import InFlightRequests, IsolationLock


class Observer(Protocol):
    """Both methods run in the pipeline's own threads, so they must be quick and do no I/O."""

    def resumed(self, requests: list[Request]) -> None:
        """These were claimed, and some worker had claimed them before."""

    def answered(self, requests: list[Request]) -> None:
        """We committed their outcomes."""


class Observers(list[Observer]):
    def resumed(self, requests: list[Request]) -> None:
        for observer in self if requests else ():
            observer.resumed(requests)

    def answered(self, requests: list[Request]) -> None:
        for observer in self if requests else ():
            observer.answered(requests)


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
    observers: Observers = field(default_factory=Observers)
    # A worker that starts again under the same name must not pass for the owner of its old leases.
    _life: str = field(default_factory=lambda: os.urandom(4).hex())

    @property
    def consumer_name(self) -> str:
        """Its form tells claim.lua that this worker shows whether it is alive."""
        return f"{self.name}:alive-{self._life}"
