"""A front end: the pipelines of its lanes, with their cancels and leases."""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import NamedTuple, Protocol

import redis

from encoderq.connection_classes import deadline
from encoderq.keys import Lane
from encoderq.retries import moment
from encoderq_worker.app.pipeline import Pipeline
from encoderq_worker.broker.connection import Broker
from encoderq_worker.broker.streams import Origin
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import cancelled
from encoderq_worker.core.inbox import Inbox
from encoderq_worker.core.threads import start_thread
from encoderq_worker.engine.core import EngineInfo
from encoderq_worker.engine.request import EngineOutput, Progress
from encoderq_worker.frontend.cancel_follower import CancelFollower
from encoderq_worker.frontend.context import FrontendContext
from encoderq_worker.frontend.engine_client import EngineClient, Engines, progress_of
from encoderq_worker.frontend.in_flight import InFlightRequests
from encoderq_worker.frontend.leases import RENEWALS_A_LEASE, Leases
from encoderq_worker.frontend.maintenance import SWEEP_EVERY_S, Maintenance
from encoderq_worker.frontend.protocols.celery.canvas_app import CanvasApp
from encoderq_worker.frontend.protocols.celery.protocol import cancel_labels
from encoderq_worker.frontend.request import Request
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.monitoring.events import EventRecorder, sizes, task_name
from encoderq_worker.monitoring.reports import HeldRequest, Report
from encoderq_worker.monitoring.spans import SpanRecorder
from encoderq_worker.monitoring.stats import StatsRecorder

#: How long a worker that stops waits for Redis to answer.
LAST_WORDS_S = 2.0

Models = Mapping[str, tuple[ModelSpec, Tokenizer]]


class FrontendPlan(NamedTuple):
    config: WorkerConfig
    consumer_name: str
    #: Its lanes, each with the number of front ends that serve it.
    lanes: dict[Lane, int]
    first_key: int
    engines: dict[str, EngineInfo]
    result_database: int
    is_standby: bool


class Supervisor(Protocol):
    """What a front end can call in the engine's process, apart from the engines."""

    def reported(self, report: Report) -> None: ...


class Frontend:
    """Its public methods are all that the engine's process can call. None of them waits."""

    def __init__(
        self,
        plan: FrontendPlan,
        models: Models,
        broker: Broker,
        supervisor: Supervisor,
        engines: Engines,
        *,
        new_inbox: Callable[[], Inbox[list[Request]]] = Inbox,
    ) -> None:
        """Starts to read the stored cancels. Nothing is claimed before `start`."""
        config, names, in_flight = plan.config, list(models), InFlightRequests()
        self._supervisor = supervisor
        self._stats, self._spans = StatsRecorder(broker), SpanRecorder(broker)
        self._events = EventRecorder(config.event_rate, config.frontends or 1)
        self._context = context = FrontendContext(
            config=config,
            consumer_name=plan.consumer_name,
            broker=broker,
            in_flight=in_flight,
            cancels=CancelFollower(broker, in_flight, names, self._cancel),
            result_database=plan.result_database,
            observers=[self._stats, self._spans, self._events],
            engines={x: EngineClient(engines, x, plan.engines[x], new_inbox) for x in names},
            keys=count(plan.first_key),
            is_standby=plan.is_standby,
        )
        canvas_app = CanvasApp(context)
        self._pipelines = [
            Pipeline(context, spec, tokenizer, canvas_app, lane=lane, frontends=frontends)
            for spec, tokenizer in models.values()
            for lane, frontends in plan.lanes.items()
        ]
        self._leases = Leases(context)
        self._maintenance = Maintenance(
            broker, in_flight, names, cancel_labels, context.cancels.replay_soon
        )
        self._last_suspect: Origin | None = None
        self._errand: threading.Thread | None = None
        start_thread("cancels", context.cancels.run)

    def start(self) -> None:
        def run() -> None:
            context = self._context
            context.cancels.has_replayed.wait()
            for pipeline in self._pipelines:
                pipeline.start()
            renewal_s = context.config.lease_s / RENEWALS_A_LEASE
            context.broker.repeat("leases", self._leases.renew, renewal_s)
            context.broker.repeat("maintenance", self._maintenance.sweep, SWEEP_EVERY_S)

        start_thread("start", run)

    def deliver(self, model: str, outputs: list[EngineOutput]) -> None:
        self._context.engines[model].process_outputs(outputs)

    def pause_claims(self, is_paused: bool) -> None:
        self._context.claim_pause.switch(is_paused)

    def stop_claiming(self, model: str) -> None:
        for pipeline in self._pipelines:
            if pipeline.model == model:
                pipeline.stopping.set()

    def try_suspects(self, seconds: float) -> None:
        """Run suspected poison messages one at a time, for so long. Claims must be paused."""
        turn_ends = time.monotonic() + seconds

        def run() -> None:
            for pipeline in self._pipelines:
                while pipeline.consumer.suspect_waits and not pipeline.stopping.is_set():
                    if entries := (claim := pipeline.consumer.claim_suspect()).entries:
                        self._last_suspect = entries[0].origin
                        pipeline.submit(claim)
                    self._context.in_flight.wait_until_idle(turn_ends - time.monotonic())
                    if time.monotonic() >= turn_ends:
                        return

        self._start_errand(run)

    def close(self) -> None:
        """Write nothing more, and requeue what is held."""

        def run() -> None:
            # If Redis is away, the leases expire by themselves.
            with suppress(redis.RedisError), deadline(moment(LAST_WORDS_S)):
                self._leases.requeue()

        self._context.broker.closed.set()
        self._start_errand(run)

    def report(self, in_engine: Progress, lists_requests: bool) -> None:
        """Send a report. `in_engine` is how far the engines have got with our requests."""
        context, pipelines, broker = self._context, self._pipelines, self._context.broker
        # In this order, so that one which is no longer claiming has told all that it holds.
        has_errand = self._errand is not None and self._errand.is_alive()
        is_receiving = any(each.is_receiving for each in pipelines)
        is_claiming = is_receiving and not context.claim_pause.has_taken_effect
        held = context.in_flight.snapshot()
        report = Report(
            pid=os.getpid(),
            counts=self._stats.take(),
            events=self._events.take(held, in_engine),
            spans=self._spans.take(),
            held=Counter([(each.model, progress_of(each, in_engine)[0]) for each in held]),
            paused=Counter([each.model for each in held if each.is_paused]),
            busy_since=next((each.claimed_at for each in held if not each.is_paused), None),
            requests=[_shown(each, in_engine) for each in held] if lists_requests else None,
            failed_at=broker.failed_at,
            refused_at=broker.refused_at,
            refusal=broker.refusal,
            is_ready=context.cancels.has_replayed.is_set(),
            is_claiming=is_claiming,
            has_errand=has_errand,
            suspect_waits=any(x.consumer.suspect_waits and x.is_receiving for x in pipelines),
            holds_suspect=self._last_suspect in context.in_flight,
        )
        self._supervisor.reported(report)

    def _start_errand(self, run: Callable[[], None]) -> None:
        self._errand = start_thread("errand", run)

    def _cancel(self, requests: list[Request]) -> None:
        by_model = defaultdict(list)
        for request in requests:
            by_model[request.model].append(request)
        for model, covered in by_model.items():
            self._context.engines[model].abort(covered, cancelled())


def _shown(request: Request, in_engine: Progress) -> HeldRequest:
    stage, started_at = progress_of(request, in_engine)
    return HeldRequest(request.id, task_name(request), sizes(request), stage, started_at)
