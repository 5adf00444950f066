"""Everything that a worker does, apart from being a Celery node."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import redis
import structlog

from encoderq import desired, keys
from encoderq.connection_classes import deadline
from encoderq.retries import moment
from encoderq_worker.app.frontend import LAST_WORDS_S
from encoderq_worker.app.heartbeat import Heartbeat
from encoderq_worker.app.isolation import isolate_suspects
from encoderq_worker.app.liveness import SHOW_ALIVE_EVERY_S, Liveness
from encoderq_worker.app.model_manager import ModelManager
from encoderq_worker.app.reconciler import LOOK_EVERY_S, Reconciler, first_models
from encoderq_worker.broker.connection import Broker
from encoderq_worker.broker.server_checks import check_server, result_database
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import StartupError
from encoderq_worker.core.threads import die, start_thread
from encoderq_worker.frontend.leases import RENEWALS_A_LEASE
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.monitoring.health import Health
from encoderq_worker.monitoring.metrics import Metrics, serve_http
from encoderq_worker.monitoring.reports import Report, model_report
from encoderq_worker.monitoring.usage import SAVE_EVERY_S

log = structlog.get_logger()

# A claim that waits for entries has returned by then.
_CLAIMS_END_S = 1.0


class Worker:
    """Loads the models, starts their engines, the front ends and the chores, and stops them all."""

    def __init__(self, specs: Sequence[ModelSpec], config: WorkerConfig, name: str) -> None:
        """Builds, checks and warms every model. Nothing is claimed before `start`."""
        self.name, self._config = name, config
        if not (specs or config.allow_model):
            raise StartupError("there is no model to serve; give --model or --allow-model")
        if len({spec.name for spec in specs}) < len(specs):
            raise StartupError("each model needs a name of its own; give one with --model NAME=ID")
        self.broker = broker = Broker(config.redis)
        check_server(broker)
        results = result_database(broker, config)
        asked = broker.retry_forever(lambda: desired.read(broker.redis))
        specs = first_models(specs, asked, config)
        self._heartbeat = heartbeat = Heartbeat(broker, config, name, self._last_reports)
        if not config.replace:
            heartbeat.check_may_join(specs)
        self._stopping = threading.Event()
        self._beats: threading.Thread | None = None

        self._models = models = ModelManager(specs, config, name, broker, heartbeat)
        self._reconciler = Reconciler(models, heartbeat, broker, config, asked)
        self._engines, self.frontends = models.engines, models.frontends
        self.totals = self.frontends.totals
        patience_s = config.engine_timeout_s / 2
        self._health = Health(broker, self._engines, self.totals, self._new_reports, patience_s)
        try:
            self._monitor()
            processes = models.load_first()
            self._health.phase = "reading the stored cancels"
            self.frontends.open(config, processes, results)
            self._health.phase = "starting"
        except BaseException:
            self.frontends.close(0)
            raise

    @property
    def specs(self) -> dict[str, ModelSpec]:
        return self._models.specs

    @property
    def is_changing_models(self) -> bool:
        return self._reconciler.busy.locked()

    def start(self, on_idle: Callable[[], None]) -> None:
        """Start serving. `on_idle` is called when other workers have replaced all of our models."""
        broker, frontends, liveness = self.broker, self.frontends, Liveness(self.broker)

        def show_alive() -> None:
            liveness.show(sorted(frontends.consumer_names))

        if self._config.replace and self.specs:
            broker.retry_forever(lambda: broker.redis.hdel(keys.DESIRED, *self.specs))
        broker.retry_forever(lambda: self._heartbeat.join(list(self.specs.values())))
        broker.retry_forever(show_alive)
        broker.repeat("alive", show_alive, SHOW_ALIVE_EVERY_S)
        self._models.start()
        start_thread("isolation", partial(isolate_suspects, frontends, self._stopping))
        self._health.phase = "serving"
        every_s = self._config.lease_s / RENEWALS_A_LEASE
        broker.repeat("watchdog", self._watch_engines, every_s)
        broker.repeat("usage", self.totals.usage.save, SAVE_EVERY_S)
        beat = partial(self._beat, on_idle)
        self._beats = broker.repeat("beat", beat, min(every_s, 1), self._stopping)
        log.info("ready", worker=self.name, models=list(self.specs), redis=broker.shown_url)
        broker.repeat("models", self._reconciler.reconcile, LOOK_EVERY_S, self._stopping)

    def stop(self, drain: bool) -> None:
        """Stop claiming, finish what can be finished in time, and requeue the rest.

        Leases are renewed and cancels followed to the end, since held requests need both.
        """
        frontends, began = self.frontends, time.monotonic()
        self._health.phase = "stopping"
        self._stopping.set()
        frontends.stop_claiming()
        log.info("stopping", held=sum(each.held.total() for each in self._new_reports()))
        if self._beats:
            self._beats.join(_CLAIMS_END_S)
        frontends.wait_until(lambda x: not x.is_claiming, began + _CLAIMS_END_S - time.monotonic())
        if drain:
            drain_s = began + self._config.drain_s - time.monotonic()
            frontends.wait_until(lambda report: not report.held, drain_s)
        last_words = moment(LAST_WORDS_S)
        frontends.close(LAST_WORDS_S)
        # If Redis is away, the heartbeat expires by itself.
        with suppress(redis.RedisError), deadline(last_words):
            self._heartbeat.leave()
            self.totals.usage.save()
        for engine in list(self._engines.values()):
            engine.wait_until_stopped()
        if self._flush_traces:
            self._flush_traces()
        log.info("stopped", requeued=sum(each.held.total() for each in frontends.reports()))

    def reports(self, iterations: bool = False) -> dict[str, dict[str, Any]]:
        """Each model's statistics, as of now."""
        self.frontends.refresh()
        return self._last_reports(iterations)

    def _last_reports(self, iterations: bool = False) -> dict[str, dict[str, Any]]:
        of_frontends, counts, reports = self.frontends.reports(), self.totals.counts, {}
        engines = self._engines.copy()
        for name, spec in self.specs.items():
            if (engine := engines.get(name)) is None:
                continue
            reports[name] = model_report(spec, engine, counts, of_frontends, self._models.gpu_uuid)
            if iterations:
                recent = engine.executor.iterations.recent.copy()
                reports[name]["iterations"] = [each._asdict() for each in recent]
        return reports

    def _new_reports(self) -> list[Report]:
        self.frontends.refresh()
        return self.frontends.reports()

    def _monitor(self) -> None:
        """Start the metrics server, before the models, so that a long build is seen to be alive."""
        if (port := self._config.metrics_port) is not None:
            checks = {"/live": self._health.why_not_alive, "/ready": self._why_not_ready}
            metrics = Metrics(self.broker, self.totals, self.reports)
            serve_http(self._config.metrics_host, port, metrics, dict(checks))
        self._flush_traces = None
        with suppress(ModuleNotFoundError):
            from encoderq_worker.monitoring import tracing

            if provider := tracing.find_provider():
                self._flush_traces = flush = tracing.Tracing(provider, self.totals.spans).flush
                self.broker.repeat("traces", flush, tracing.FLUSH_EVERY_S, self._stopping)

    def _why_not_ready(self) -> str | None:
        is_loading = not self._reconciler.has_caught_up
        return self._health.why_not_ready() or (
            "the worker is loading the models that were added" if is_loading else None
        )

    def _beat(self, on_idle: Callable[[], None]) -> None:
        self.frontends.refresh_active()
        for spec, rival in (replaced := self._heartbeat.beat()):
            log.warning(
                "a model has been replaced, and is served no more", model=spec.name, by=rival
            )
            self.frontends.stop_claiming(spec.name)
        if replaced and not (self._heartbeat.has_models or self._config.allow_model):
            self._stopping.set()
            on_idle()
            return
        for each in replaced:
            self._reconciler.note_replaced(*each)

    def _watch_engines(self) -> None:
        if hung := self._health.hung_engine(self._config.engine_timeout_s):
            die(f"{hung} (--engine-timeout-s)")
