"""Whether a worker is alive, by its real progress, and whether it is ready for work."""

import time
from collections.abc import Callable, Mapping

from encoderq_worker.broker.connection import Broker
from encoderq_worker.engine.core import EngineCore
from encoderq_worker.monitoring.reports import Report, Totals

_REDIS_SETTLES_S = 1.0


class Health:
    def __init__(
        self,
        broker: Broker,
        engines: Mapping[str, EngineCore],
        totals: Totals,
        reports: Callable[[], list[Report]],
        patience_s: float,
    ) -> None:
        self._broker = broker
        self._engines = engines
        self._totals = totals
        self._reports = reports
        self._patience_s = patience_s
        self.phase = "loading its models"

    def hung_engine(self, longer_than_s: float) -> str | None:
        for name, engine in list(self._engines.items()):
            if self.phase == "serving" and _since(engine.executor.stepped_at) > longer_than_s:
                return f"the engine of {name} has hung"
        return None

    def why_not_alive(self) -> str | None:
        """Say what is stuck. Waiting for Redis is not, since a restart would not mend that."""
        if hung := self.hung_engine(self._patience_s):
            return hung
        reports = self._reports()
        if busy_since := [each.busy_since for each in reports if each.busy_since is not None]:
            progress = [each.executor.iterations.ended_at for each in [*self._engines.values()]]
            progress += [min(busy_since), self._totals.answered_at, self._broker.failed_at]
            progress += [each.failed_at for each in reports]
            if _since(max(progress)) > self._patience_s:
                held = sum(each.held.total() - each.paused.total() for each in reports)
                return f"{held} requests are held, and none has moved for {self._patience_s:g} s"
        return None

    def why_not_ready(self) -> str | None:
        if self.phase != "serving":
            return f"the worker is {self.phase}"
        users: list[Broker | Report] = [self._broker, *self._reports()]
        if any(_since(each.failed_at) < _REDIS_SETTLES_S for each in users):
            return "Redis does not answer"
        for each in users:
            if _since(each.refused_at) < _REDIS_SETTLES_S:
                return f"Redis refuses a command: {each.refusal}"
        return self.why_not_alive()


def _since(moment: float) -> float:
    return time.monotonic() - moment
