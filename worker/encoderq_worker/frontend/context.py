"""What all the models and lanes of one front end share."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.frontend.cancel_follower import CancelFollower
from encoderq_worker.frontend.engine_client import EngineClient
from encoderq_worker.frontend.in_flight import InFlightRequests
from encoderq_worker.frontend.prefetch import ClaimPause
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


@dataclass(kw_only=True)
class FrontendContext:
    config: WorkerConfig
    #: Our name in the consumer group.
    consumer_name: str
    broker: Broker
    in_flight: InFlightRequests
    cancels: CancelFollower
    #: Where Celery's results go.
    result_database: int
    observers: list[Observer]
    #: By model.
    engines: dict[str, EngineClient]
    #: Name requests to the engines. No other front end has the same.
    keys: Iterator[int]
    #: Whether it leaves light live work, and most looks for expired leases, to its lane's first.
    is_standby: bool
    claim_pause: ClaimPause = field(default_factory=ClaimPause)
