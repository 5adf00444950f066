"""What all the models of one worker share."""

import os
from dataclasses import dataclass, field

from encoderq_worker.config import WorkerConfig
from encoderq_worker.queue.cancel_follower import CancelFollower
from encoderq_worker.queue.gate import Gate
from encoderq_worker.queue.holdings import Holdings
from encoderq_worker.queue.link import Link
from encoderq_worker.queue.observers import Observers


@dataclass
class Host:
    config: WorkerConfig
    #: The Celery node's name.
    name: str
    link: Link
    holdings: Holdings
    cancels: CancelFollower
    #: Where Celery's results go.
    result_database: int
    gate: Gate = field(default_factory=Gate)
    observers: Observers = field(default_factory=Observers)
    # A worker that starts again under the same name must not pass for the owner of its old leases.
    _life: str = field(default_factory=lambda: os.urandom(4).hex())

    @property
    def consumer(self) -> str:
        """Its form tells claim.lua that this worker shows whether it is alive."""
        return f"{self.name}:alive-{self._life}"
