"""A front end: the pipelines of its lanes, with their cancels and leases."""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from queue import Queue
from typing import NamedTuple, Protocol

import redis

from encoderq.connection_classes import deadline
from encoderq.keys import Lane
from encoderq.retries import moment
from encoderq_worker.app.pipelines import Models, Pipelines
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
from encoderq_worker.frontend.protocols.celery.protocol import cancel_labels
from encoderq_worker.frontend.request import Request
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.monitoring.events import EventRecorder, sizes, task_name
from encoderq_worker.monitoring.reports import HeldRequest, Report
from encoderq_worker.monitoring.spans import SpanRecorder
from encoderq_worker.monitoring.stats import StatsRecorder

#: How long a worker that stops waits for Redis to answer.
LAST_WORDS_S = 2.0


class FrontendPlan(NamedTuple):
    config: WorkerConfig
    consumer_name: str
    #: Its lanes, each with the number of front ends that serve it.
    lanes: dict[Lane, int]
    first_key: int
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
        """Set it up, with no model yet. `models` are those that this process has read already."""
        config, in_flight, clients = plan.config, InFlightRequests(), dict[str, EngineClient]()
        self._supervisor = supervisor
        self._stats, self._spans = StatsRecorder(broker), SpanRecorder(broker)
        self._events = EventRecorder(config.event_rate, config.frontends or 1)
        self._context = context = FrontendContext(
            config=config,
            consumer_name=plan.consumer_name,
            broker=broker,
            in_flight=in_flight,
            cancels=CancelFollower(broker, in_flight, clients, self._cancel),
            result_database=plan.result_database,
            observers=[self._stats, self._spans, self._events],
            engines=clients,
            keys=count(plan.first_key),
            is_standby=plan.is_standby,
        )
        self._pipelines = Pipelines(context, plan.lanes, models, engines, new_inbox)
        self._leases = Leases(context)
        self._maintenance = Maintenance(
            broker, in_flight, clients, cancel_labels, context.cancels.replay_soon
        )
        self._last_suspect: Origin | None = None
        self._errand: threading.Thread | None = None
        # By model: set when nothing more is to be claimed for it.
        self._stopping: dict[str, threading.Event] = {}
        self._changes: Queue[Callable[[], object]] = Queue()
        start_thread("changes", self._make_changes)

    def add_model(self, name: str, info: EngineInfo, unread: ModelSpec | None) -> None:
        stopping = self._stopping[name] = threading.Event()
        self._changes.put(partial(self._pipelines.add, name, info, unread, stopping))

    def remove_model(self, name: str) -> None:
        def run() -> None:
            if self._errand:
                self._errand.join()
            self._pipelines.remove(name)

        self._stopping.pop(name).set()
        self._changes.put(run)

    def read_cancels(self) -> None:
        """Start to read the stored cancels, for the models that have been added."""
        self._changes.put(lambda: start_thread("cancels", self._context.cancels.run))

    def start(self) -> None:
        """Start claiming."""

        def run() -> None:
            context = self._context
            context.cancels.has_replayed.wait()
            self._pipelines.start()
            renewal_s = context.config.lease_s / RENEWALS_A_LEASE
            context.broker.repeat("leases", self._leases.renew, renewal_s)
            context.broker.repeat("maintenance", self._maintenance.sweep, SWEEP_EVERY_S)

        self._changes.put(run)

    def deliver(self, model: str, outputs: list[EngineOutput]) -> None:
        if engine := self._context.engines.get(model):
            engine.process_outputs(outputs)

    def pause_claims(self, is_paused: bool) -> None:
        self._context.claim_pause.switch(is_paused)

    def stop_claiming(self, model: str) -> None:
        self._stopping[model].set()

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
                self._leases.requeue(self._context.in_flight.snapshot())

        self._context.broker.closed.set()
        self._start_errand(run)

    def report(self, in_engine: Progress, lists_requests: bool) -> None:
        """Send a report. `in_engine` is how far the engines have got with our requests."""
        context, broker = self._context, self._context.broker
        # In this order, so that one which is no longer claiming has told all that it holds.
        has_errand = self._errand is not None and self._errand.is_alive()
        is_changing, pipelines = self._changes.unfinished_tasks > 0, list(self._pipelines)
        receiving = {each.model for each in pipelines if each.is_receiving}
        is_claiming = bool(receiving) and not context.claim_pause.has_taken_effect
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
            is_ready=context.cancels.has_replayed.is_set() and not is_changing,
            models={each.model: each.model in receiving for each in pipelines},
            is_claiming=is_claiming,
            has_errand=has_errand,
            suspect_waits=any(x.consumer.suspect_waits and x.is_receiving for x in pipelines),
            holds_suspect=self._last_suspect in context.in_flight,
        )
        self._supervisor.reported(report)

    def _make_changes(self) -> None:
        """What takes long is done here, in order, so that reports go on meanwhile."""
        while True:
            self._changes.get()()
            self._changes.task_done()

    def _start_errand(self, run: Callable[[], None]) -> None:
        self._errand = start_thread("errand", run)

    def _cancel(self, requests: list[Request]) -> None:
        by_model = defaultdict(list)
        for request in requests:
            by_model[request.model].append(request)
        for model, covered in by_model.items():
            if engine := self._context.engines.get(model):
                engine.abort(covered, cancelled())


def _shown(request: Request, in_engine: Progress) -> HeldRequest:
    stage, started_at = progress_of(request, in_engine)
    return HeldRequest(request.id, task_name(request), sizes(request), stage, started_at)
