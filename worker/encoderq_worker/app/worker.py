"""Everything that a worker does, apart from being a Celery node."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import redis
import structlog

from encoderq.connection_classes import deadline
from encoderq.retries import moment
from encoderq_worker.app.pipeline import Pipeline
from encoderq_worker.backends.select import find_gpu, open_backend, open_decoder
from encoderq_worker.broker.connection import Broker
from encoderq_worker.broker.server_checks import check_server, result_database
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import StartupError, cancelled
from encoderq_worker.core.threads import die, start_thread
from encoderq_worker.engine.micro_batch import LaneActivity
from encoderq_worker.frontend.cancel_follower import CancelFollower
from encoderq_worker.frontend.context import WorkerContext
from encoderq_worker.frontend.engine_client import EngineClient
from encoderq_worker.frontend.heartbeat import Heartbeat
from encoderq_worker.frontend.in_flight import InFlightRequests
from encoderq_worker.frontend.leases import SHOW_ALIVE_EVERY_S, Leases, Liveness
from encoderq_worker.frontend.maintenance import SWEEP_EVERY_S, Maintenance
from encoderq_worker.frontend.protocols.celery.canvas_app import CanvasApp
from encoderq_worker.frontend.protocols.celery.protocol import cancel_labels
from encoderq_worker.frontend.request import Request
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.monitoring.health import Health
from encoderq_worker.monitoring.metrics import Metrics, serve_http
from encoderq_worker.monitoring.stats import Stats, report

log = structlog.get_logger()

_RENEWALS_A_LEASE = 7
#: How long a worker that stops waits for Redis to answer.
LAST_WORDS_S = 2.0


class Worker:
    """Loads the models, starts their pipelines and the periodic chores, and stops them all."""

    def __init__(self, specs: Sequence[ModelSpec], config: WorkerConfig, name: str) -> None:
        """Builds, checks and warms every model. Nothing is claimed before `start`."""
        names = [spec.name for spec in specs]
        if not names or len(set(names)) < len(names):
            raise StartupError("each model needs a name of its own; give one with --model NAME=ID")
        broker, in_flight = Broker(config.redis), InFlightRequests()
        check_server(broker)
        results = result_database(broker, config)
        follower = CancelFollower(broker, in_flight, names, self._cancel)
        self.context = context = WorkerContext(config, name, broker, in_flight, follower, results)
        self.pipelines: dict[str, Pipeline] = {}
        self.stats = Stats(broker)
        self._health = Health(context, self.stats)
        self._leases = Leases(self.context)
        self._maintenance = Maintenance(
            broker, in_flight, names, cancel_labels, follower.replay_soon
        )
        self._heartbeat = Heartbeat(self.context, specs)
        self._heartbeat.check_may_join()
        self._stopping = threading.Event()
        self._claimers: list[threading.Thread] = []

        gpu = find_gpu(config)
        self._gpu_uuid = None if isinstance(gpu, str) else gpu.uuid
        self._monitor()
        start_thread("cancels", follower.run)
        activity, canvas_app = LaneActivity(), CanvasApp(self.context)
        for spec in specs:
            tokenizer = Tokenizer(spec)
            backend = (
                open_decoder(spec, tokenizer, config, gpu)
                if spec.has_decoder
                else open_backend(spec, tokenizer, config, gpu)
            )
            context.engines[spec.name] = EngineClient(backend, config, activity)
            self.pipelines[spec.name] = Pipeline(context, spec, tokenizer, backend, canvas_app)
        self._health.phase = "reading the stored cancels"
        follower.has_replayed.wait()
        self._health.phase = "starting"

    def start(self, on_idle: Callable[[], None]) -> None:
        """Start serving. `on_idle` is called when other workers have replaced all of our models."""
        context = self.context
        liveness = Liveness(context)
        context.broker.retry_forever(lambda: self._heartbeat.join(self.reports()))
        context.broker.retry_forever(liveness.show)
        self._every(SHOW_ALIVE_EVERY_S, "alive", liveness.show, context.broker.closed)
        for pipeline in self.pipelines.values():
            self._claimers += pipeline.start()
        self._health.phase = "serving"
        renewal_s, closed = context.config.lease_s / _RENEWALS_A_LEASE, context.broker.closed
        self._every(renewal_s, "leases", self._leases.renew, closed)
        self._every(renewal_s, "watchdog", self._watch_engines, closed)
        self._every(SWEEP_EVERY_S, "maintenance", self._maintenance.sweep, closed)
        beats = self._every(min(renewal_s, 1), "beat", lambda: self._beat(on_idle), self._stopping)
        self._claimers.append(beats)
        url = context.broker.shown_url
        log.info("ready", worker=context.name, models=list(self.pipelines), redis=url)

    def stop(self, drain: bool) -> None:
        """Stop claiming, finish what can be finished in time, and requeue the rest.

        Leases are renewed and cancels followed to the end, since held requests need both.
        """
        context = self.context
        give_up = time.monotonic() + (context.config.drain_s if drain else 0)
        self._health.phase = "stopping"
        log.info("stopping", held=len(context.in_flight))
        for stopping in (self._stopping, *(each.stopping for each in self.pipelines.values())):
            stopping.set()
        claims_end = moment(1)
        for thread in self._claimers:
            thread.join(max(claims_end - time.monotonic(), 0))
        context.in_flight.wait_until_empty(give_up - time.monotonic())
        context.broker.closed.set()
        # If Redis is away, the leases and the heartbeat expire by themselves.
        with suppress(redis.RedisError), deadline(moment(LAST_WORDS_S)):
            self._leases.requeue()
            self._heartbeat.leave()
        for pipeline in self.pipelines.values():
            pipeline.wait_until_stopped()
        if self._flush_traces:
            self._flush_traces()
        log.info("stopped", requeued=len(context.in_flight))

    def reports(self, iterations: bool = False) -> dict[str, dict[str, Any]]:
        held, engines, reports = self.context.in_flight.snapshot(), self.context.engines, {}
        for name, pipeline in list(self.pipelines.items()):
            reports[name] = report(pipeline.spec, engines[name], self.stats, held, self._gpu_uuid)
            if iterations:
                recent = engines[name].executor.iterations.recent.copy()
                reports[name]["iterations"] = [each._asdict() for each in recent]
        return reports

    def _monitor(self) -> None:
        """Start the metrics server, before the models, so that a long build is seen to be alive."""
        context, health = self.context, self._health
        context.observers.append(self.stats)
        if (port := context.config.metrics_port) is not None:
            checks = {"/live": health.why_not_alive, "/ready": health.why_not_ready}
            metrics = Metrics(context.broker, self.stats, self.reports)
            serve_http(context.config.metrics_host, port, metrics, dict(checks))
        self._flush_traces = None
        with suppress(ModuleNotFoundError):
            from encoderq_worker.monitoring import tracing

            if provider := tracing.find_provider():
                context.observers.append(traces := tracing.Tracing(provider, context.broker))
                self._flush_traces = traces.flush
                self._every(tracing.FLUSH_EVERY_S, "traces", traces.flush, self._stopping)

    def _every(
        self, seconds: float, name: str, chore: Callable[[], None], stop: threading.Event
    ) -> threading.Thread:
        def repeat() -> None:
            while True:
                self.context.broker.retry_forever(chore, stop)
                if stop.wait(seconds):
                    return

        return start_thread(name, repeat)

    def _beat(self, on_idle: Callable[[], None]) -> None:
        for name, rival in self._heartbeat.beat(self.reports()).items():
            log.warning("a model has been replaced, and is served no more", model=name, by=rival)
            self.pipelines[name].stopping.set()
        if all(pipeline.stopping.is_set() for pipeline in self.pipelines.values()):
            self._stopping.set()
            on_idle()

    def _watch_engines(self) -> None:
        if hung := self._health.hung_engine(self.context.config.engine_timeout_s):
            die(f"{hung} (--engine-timeout-s)")

    def _cancel(self, requests: list[Request]) -> None:
        by_model = defaultdict(list)
        for request in requests:
            by_model[request.model].append(request)
        for model, covered in by_model.items():
            self.context.engines[model].abort(covered, cancelled())
