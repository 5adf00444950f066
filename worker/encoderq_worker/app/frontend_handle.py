"""One front end, as the engine's process knows it."""

import threading
from collections.abc import Callable, Container, Mapping

from encoderq_worker.app.frontend import Frontend, FrontendPlan
from encoderq_worker.core.errors import RequestFailure
from encoderq_worker.engine.core import EngineCore
from encoderq_worker.engine.request import EngineOutput, EngineRequest, Progress
from encoderq_worker.frontend.engine_client import EngineName
from encoderq_worker.monitoring.reports import HeldRequest, Report

#: A request's key is its front end's number times this, plus that front end's own count.
KEYS_A_FRONTEND = 1 << 44


class FrontendHandle:
    """It is the front end's `Supervisor` and `Engines`, and asks it for reports."""

    #: The front end itself, or what stands for it in the channel of control.
    frontend: Frontend
    #: Its `deliver`, through the channel of requests and outputs.
    deliver: Callable[[str, list[EngineOutput]], None]

    def __init__(
        self,
        plan: FrontendPlan,
        engines: Mapping[str, EngineCore],
        on_report: Callable[[Report], None],
    ) -> None:
        self.plan = plan
        self.number = plan.first_key // KEYS_A_FRONTEND
        self._keys = range(plan.first_key, plan.first_key + KEYS_A_FRONTEND)
        self._engines = engines
        self._on_report = on_report
        self._asking = threading.Lock()
        self._answered = threading.Condition()
        self._asks = self._answers = 0
        self._has_ended = False
        self.report: Report | None = None
        #: As of the last report that listed them.
        self.requests: list[HeldRequest] = []
        #: Whether its next report is likely to have news.
        self.is_active = False
        #: Each report sets it to 0, and `Frontends` counts it up.
        self.silent_s = 0.0

    def submit(self, engine: EngineName, requests: list[EngineRequest]) -> None:
        if found := self._find(*engine):
            found.executor.submit(requests)
        self.is_active = True

    def terminate(self, engine: EngineName, keys: Container[int], reason: RequestFailure) -> None:
        if found := self._find(*engine):
            found.executor.terminate(keys, reason)

    def reported(self, report: Report) -> None:
        self._on_report(report)
        with self._answered:
            self.report, self._answers = report, self._answers + 1
            self.is_active, self.silent_s = bool(report.held or report.counts), 0.0
            if report.requests is not None:
                self.requests = report.requests
            self._answered.notify_all()

    def ask(self, lists_requests: bool = False) -> int:
        """Ask for a report, and give its number. It shows the effect of all earlier calls."""
        with self._asking:
            self._asks += 1
            self.frontend.report(self._progress(), lists_requests)
            return self._asks

    def wait_for_report(self, number: int, timeout_s: float) -> bool:
        """Give False if the time runs out, and the front end is still there."""
        with self._answered:
            return self._answered.wait_for(
                lambda: self._answers >= number or self._has_ended, timeout_s
            )

    def end(self) -> None:
        """Note that its process has ended, and drop its requests. Redis still has them."""
        with self._answered:
            self._has_ended, self.report, self.requests = True, None, []
            self._answered.notify_all()
        reason = RequestFailure("worker_lost", "its front end has ended")
        for engine in list(self._engines.values()):
            engine.executor.terminate(self._keys, reason)

    def _find(self, model: str, number: int) -> EngineCore | None:
        engine = self._engines.get(model)
        return engine if engine and engine.info.number == number else None

    def _progress(self) -> Progress:
        return {
            key: progress
            for engine in list(self._engines.values())
            for key, progress in engine.executor.progress().items()
            if key in self._keys
        }
