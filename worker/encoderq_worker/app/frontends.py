"""A worker's front ends: it starts them, hands them their outputs, and replaces any that ends."""

import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, cycle, islice
from typing import Any

import structlog

from encoderq.keys import LANES, Lane
from encoderq_worker.app.frontend import Frontend, FrontendPlan
from encoderq_worker.app.frontend_handle import KEYS_A_FRONTEND, FrontendHandle
from encoderq_worker.app.frontend_process import run_frontend, silence_limit_s
from encoderq_worker.app.liveness import new_consumer_name
from encoderq_worker.app.pipelines import Models
from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.channel import Channel
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.fork_server import ForkServer
from encoderq_worker.core.inbox import ChannelSelector, Inbox
from encoderq_worker.core.threads import die, start_thread
from encoderq_worker.engine.core import EngineCore, EngineInfo
from encoderq_worker.engine.request import EngineOutput
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.monitoring.reports import HeldRequest, Report, Totals

log = structlog.get_logger()

_ASK_ACTIVE_EVERY_S, _ASK_IDLE_EVERY_S = 0.2, 1.5
_REPORT_PATIENCE_S = 0.5
_LOOK_AGAIN_S = 0.02
# By then `Liveness` shows the new consumer. And one that ends at once keeps no core busy.
_RESTART_AFTER_S = 1.0
_TRIES_TO_START = 3


class Frontends:
    """With no processes to start, it has one front end in this process, for both lanes."""

    def __init__(
        self,
        worker: str,
        models: Models,
        engines: Mapping[str, EngineCore],
        broker: Broker,
        may_fork: bool,
    ) -> None:
        """Call it before CUDA is used or any thread is started, since it may fork.

        Front ends that are processes get a copy of `models`, as it is now.
        """
        self._worker = worker
        self._models = models
        self._engines = engines
        self._broker = broker
        self._forks = ForkServer(partial(run_frontend, models), "front end") if may_fork else None
        self._selector = ChannelSelector()
        self.totals = Totals(broker)
        #: Set by each report which says so.
        self.suspect_waits = threading.Event()
        # By number. It is replaced, and never changed.
        self._running: dict[int, FrontendHandle] = {}
        self._numbers = count()
        #: One for each front end, also for one that is about to start.
        self.consumer_names: set[str] = set()
        # What a new front end must be told, which the lock keeps in step with `_running`.
        self._lock = threading.Lock()
        self._has_started = self._is_paused = self._is_stopping = False
        self._served: dict[str, tuple[EngineInfo, ModelSpec | None]] = {}
        self._stopped_models: set[str] = set()

    def new_inbox(self) -> Inbox[Any]:
        """An inbox for an executor, whose thread then reads the front ends' requests itself."""
        return self._selector.new_inbox() if self._forks else Inbox()

    def open(self, config: WorkerConfig, processes: int, result_database: int) -> None:
        """Start so many processes, and wait until all have read the stored cancels."""
        config, lanes = replace(config, frontends=processes), _share_lanes(processes)
        self._served = {name: (engine.info, None) for name, engine in self._engines.items()}
        plans = [
            FrontendPlan(config, "", each, 0, result_database, number >= len(LANES))
            for number, each in enumerate(lanes)
        ]
        if self._forks and processes:
            for plan in plans:
                self._fork(self._forks, self._new_handle(plan))
        else:
            if self._forks:
                self._forks.close()
                self._forks = None
            handle = self._new_handle(plans[0])
            frontend = Frontend(handle.plan, self._models, self._broker, handle, handle)
            self._add(handle, frontend, frontend.deliver)
        start_thread("reports", partial(self._keep_asking, silence_limit_s(config.lease_s)))
        while sum(report.is_ready for report in self.reports()) < len(plans):
            time.sleep(_LOOK_AGAIN_S)
            self.refresh()

    def start(self) -> None:
        with self._lock:
            self._has_started = True
            self._tell(lambda frontend: frontend.start())

    def pause_claims(self, is_paused: bool) -> None:
        with self._lock:
            self._is_paused = is_paused
            self._tell(lambda frontend: frontend.pause_claims(is_paused))

    def add_model(self, spec: ModelSpec, info: EngineInfo) -> bool:
        """Have one of `models` served. Give whether every front end could read it."""
        unread = spec if self._forks else None
        with self._lock:
            self._served[spec.name] = info, unread
            self._tell(lambda frontend: frontend.add_model(spec.name, info, unread))
            if self._is_stopping:
                self._stop_claiming(spec.name)
        self.wait_until(lambda report: report.is_ready)
        return all(spec.name in report.models or not report.is_ready for report in self.reports())

    def remove_model(self, model: str, drain_s: float) -> None:
        """Stop claiming for a model, finish what can be finished in time, and requeue the rest."""

        def is_drained(report: Report) -> bool:
            return not report.models.get(model) and all(name != model for name, _ in report.held)

        self.stop_claiming(model)
        self.wait_until(is_drained, drain_s)
        with self._lock:
            del self._served[model]
            self._stopped_models.remove(model)
            self._tell(lambda frontend: frontend.remove_model(model))
        self.wait_until(lambda report: report.is_ready)

    def stop_claiming(self, model: str | None = None) -> None:
        """With no `model`, it holds for all, also for any that is yet to be added."""
        with self._lock:
            self._is_stopping |= model is None
            for name in self._served:
                if model in (name, None):
                    self._stop_claiming(name)

    def close(self, timeout_s: float) -> None:
        """Have the front ends requeue what they hold, and end their processes."""
        with self._lock:
            self._broker.closed.set()
            self._tell(lambda frontend: frontend.close())
        self.wait_until(lambda report: not report.has_errand, timeout_s)
        if self._forks:
            self._forks.close()

    def deliver(self, model: str, outputs: list[EngineOutput]) -> None:
        by_frontend = defaultdict(list)
        for output in outputs:
            by_frontend[output.key // KEYS_A_FRONTEND].append(output)
        for number, its_outputs in by_frontend.items():
            if handle := self._running.get(number):
                handle.deliver(model, its_outputs)

    def handles(self) -> list[FrontendHandle]:
        return list(self._running.values())

    def reports(self) -> list[Report]:
        """The last report of each."""
        return [report for handle in self.handles() if (report := handle.report)]

    def refresh(self, lists_requests: bool = False) -> bool:
        """Get a new report from each. Give False if one is slow, whose last report then stands."""
        return _refresh(self.handles(), lists_requests)

    def refresh_active(self) -> None:
        """As `refresh`, but an idle front end is not woken. Its last report is under 2 s old."""
        _refresh([each for each in self.handles() if each.is_active], lists_requests=False)

    def held_requests(self) -> list[HeldRequest]:
        self.refresh(lists_requests=True)
        return [request for handle in self.handles() for request in handle.requests]

    def wait_until(self, holds: Callable[[Report], bool], timeout_s: float = float("inf")) -> bool:
        """Wait until something holds for every front end, and give whether it came to that."""
        give_up = time.monotonic() + timeout_s
        while not (self.refresh() and all(map(holds, self.reports()))):
            if time.monotonic() >= give_up:
                return False
            time.sleep(_LOOK_AGAIN_S)
        return True

    def _stop_claiming(self, model: str) -> None:
        self._stopped_models.add(model)
        self._tell(lambda frontend: frontend.stop_claiming(model))

    def _tell(self, call: Callable[[Frontend], None]) -> None:
        for handle in self.handles():
            call(handle.frontend)

    def _new_handle(self, plan: FrontendPlan) -> FrontendHandle:
        name, first_key = new_consumer_name(self._worker), next(self._numbers) * KEYS_A_FRONTEND
        self.consumer_names.add(name)
        plan = plan._replace(consumer_name=name, first_key=first_key)
        return FrontendHandle(plan, self._engines, self._note)

    def _note(self, report: Report) -> None:
        self.totals.add(report)
        if report.suspect_waits:
            self.suspect_waits.set()

    def _add(
        self,
        handle: FrontendHandle,
        frontend: Frontend,
        deliver: Callable[[str, list[EngineOutput]], None],
    ) -> None:
        with self._lock:
            handle.frontend, handle.deliver = frontend, deliver
            handle.ask()  # so that it reports before any request can kill it
            self._running = {**self._running, handle.number: handle}
            frontend.pause_claims(self._is_paused)
            for model, (info, unread) in self._served.items():
                frontend.add_model(model, info, unread)
            frontend.read_cancels()
            for model in self._stopped_models:
                frontend.stop_claiming(model)
            if self._has_started:
                frontend.start()

    def _fork(self, forks: ForkServer, handle: FrontendHandle, tries: int = 1) -> None:
        def serve() -> None:
            control.serve(handle)
            self._selector.remove(data)
            data.close()
            if self._broker.closed.is_set():
                return
            failures = 0 if handle.report else tries
            if failures == _TRIES_TO_START:
                die(f"a front end has failed to start {failures} times")
            with self._lock:
                self._running = {n: x for n, x in self._running.items() if x is not handle}
            handle.end()
            successor = self._new_handle(handle.plan)
            self.consumer_names.remove(handle.plan.consumer_name)
            if not self._broker.closed.wait(_RESTART_AFTER_S):
                log.info("a front end starts again", lanes=list(handle.plan.lanes))
                self._fork(forks, successor, failures + 1)

        control, data = (Channel(end, "frontend") for end in forks.fork())
        control.send(handle.plan)
        self._add(handle, control.remote, data.remote.deliver)
        self._selector.add(data, handle)
        start_thread("frontend", serve)

    def _keep_asking(self, silence_limit_s: float) -> None:
        """Collect events and counts, and kill a front end that has stopped answering."""
        while not self._broker.closed.wait(_ASK_ACTIVE_EVERY_S):
            for handle in self.handles():
                # Not by the clock, so that a freeze of this process is blamed on no other.
                handle.silent_s += _ASK_ACTIVE_EVERY_S
                if handle.is_active or handle.silent_s > _ASK_IDLE_EVERY_S:
                    handle.ask()
                if handle.silent_s > silence_limit_s:
                    handle.silent_s = 0.0
                    _kill(handle.report)


def _refresh(handles: list[FrontendHandle], lists_requests: bool) -> bool:
    asked = [(handle, handle.ask(lists_requests)) for handle in handles]
    give_up = time.monotonic() + _REPORT_PATIENCE_S
    return all(each.wait_for_report(n, give_up - time.monotonic()) for each, n in asked)


def _kill(last: Report | None) -> None:
    if not last:
        die("a front end has hung while it started")
    if last.pid != os.getpid():
        log.error("a front end has hung, and is killed", pid=last.pid)
        with suppress(ProcessLookupError):
            os.kill(last.pid, signal.SIGKILL)


def _share_lanes(processes: int) -> list[dict[Lane, int]]:
    """Each front end's lanes, and how many serve each. Two or more have one lane each."""
    if processes <= 1:
        return [dict.fromkeys(LANES, 1)]
    lanes = list(islice(cycle(LANES), processes))
    return [{lane: lanes.count(lane)} for lane in lanes]
