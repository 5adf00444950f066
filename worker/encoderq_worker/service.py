"""Everything that a worker does, apart from being a Celery node."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import redis
import structlog

from encoderq_worker.backends.choice import find_gpu, open_backend
from encoderq_worker.config import WorkerConfig
from encoderq_worker.errors import StartupError, cancelled
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.tokenizer import Tokenizer
from encoderq_worker.pipeline import Pipeline
from encoderq_worker.queue.cancel_follower import CancelFollower
from encoderq_worker.queue.heartbeat import Heartbeat
from encoderq_worker.queue.holdings import Holdings
from encoderq_worker.queue.host import Host
from encoderq_worker.queue.leases import Leases
from encoderq_worker.queue.link import Link
from encoderq_worker.queue.plain_door import PlainDoor
from encoderq_worker.request import Request
from encoderq_worker.threads import die, start_thread

log = structlog.get_logger()

_RENEWALS_A_LEASE = 7


class Service:
    def __init__(self, specs: Sequence[ModelSpec], config: WorkerConfig, name: str) -> None:
        """Builds, checks and warms every model. Nothing is claimed before `start`."""
        names = [spec.name for spec in specs]
        if not names or len(set(names)) < len(names):
            raise StartupError("each model needs a name of its own; give one with --model NAME=ID")
        link, holdings = Link(config.redis), Holdings()
        link.check_server()
        follower = CancelFollower(link, holdings, self._cancel)
        self.host = Host(config, name, link, holdings, follower)

        gpu = find_gpu(config)
        self.pipelines: dict[str, Pipeline] = {}
        for spec in specs:
            tokenizer = Tokenizer(spec)
            backend = open_backend(spec, tokenizer, config, gpu)
            doors = [PlainDoor(spec, config)]
            self.pipelines[spec.name] = Pipeline(self.host, spec, tokenizer, backend, doors)

        self._leases = Leases(self.host)
        self._heartbeat = Heartbeat(self.host, specs)
        self._intakes: list[threading.Thread] = []

    def start(self) -> None:
        host = self.host
        start_thread("cancels", host.cancels.run)
        for pipeline in self.pipelines.values():
            self._intakes += pipeline.start()
        renewal_s = host.config.lease_s / _RENEWALS_A_LEASE
        self._every(renewal_s, "leases", self._leases.renew, host.link.closed)
        self._every(renewal_s, "watchdog", self._watch_engines, host.link.closed)
        self._intakes.append(self._every(renewal_s, "heartbeat", self._beat, host.stopping))
        log.info("ready", worker=host.name, models=list(self.pipelines), redis=host.link.shown_url)

    def stop(self, drain: bool) -> None:
        """Stop claiming, finish what can be finished in time, and hand the rest back.

        Leases are renewed and cancels followed to the end, since held requests need both.
        """
        host = self.host
        give_up = time.monotonic() + (host.config.drain_s if drain else 0)
        host.stopping.set()
        for thread in self._intakes:
            thread.join(timeout=1)
        host.holdings.wait_until_empty(give_up - time.monotonic())
        host.link.closed.set()
        # If Redis is away, the leases and the heartbeat lapse by themselves.
        with suppress(redis.RedisError):
            self._leases.hand_back()
            self._heartbeat.leave()
        log.info("stopped", handed_back=len(host.holdings.snapshot()))

    def _every(
        self, seconds: float, name: str, chore: Callable[[], None], stop: threading.Event
    ) -> threading.Thread:
        def repeat() -> None:
            while True:
                self.host.link.persist(chore, stop)
                if stop.wait(seconds):
                    return

        return start_thread(name, repeat)

    def _beat(self) -> None:
        self._heartbeat.beat({name: each.report() for name, each in self.pipelines.items()})

    def _watch_engines(self) -> None:
        for name, pipeline in self.pipelines.items():
            if time.monotonic() - pipeline.executor.turned_at > self.host.config.engine_timeout_s:
                die(f"the engine of {name} has hung (--engine-timeout-s)")

    def _cancel(self, requests: list[Request]) -> None:
        by_model = defaultdict(list)
        for request in requests:
            by_model[request.model].append(request)
        for model, covered in by_model.items():
            self.pipelines[model].executor.terminate(covered, cancelled())
