"""Whether a worker is alive, by its real progress, and whether it is ready for work."""

import time

from encoderq_worker.frontend.context import WorkerContext
from encoderq_worker.monitoring.stats import Stats

_REDIS_SETTLES_S = 1.0


class Health:
    def __init__(self, context: WorkerContext, stats: Stats) -> None:
        self._context = context
        self._stats = stats
        self.phase = "loading its models"

    def hung_engine(self, longer_than_s: float) -> str | None:
        for name, engine in list(self._context.engines.items()):
            if self.phase == "serving" and _since(engine.executor.stepped_at) > longer_than_s:
                return f"the engine of {name} has hung"
        return None

    def why_not_alive(self) -> str | None:
        """Say what is stuck. Waiting for Redis is not, since a restart would not mend that."""
        patience_s = self._context.config.engine_timeout_s / 2
        if hung := self.hung_engine(patience_s):
            return hung
        if held := [each for each in self._context.in_flight.snapshot() if not each.is_paused]:
            progress = [
                each.executor.iterations.ended_at for each in self._context.engines.values()
            ]
            progress += [held[0].claimed_at, self._stats.answered_at]
            progress += [self._context.broker.failed_at]
            if _since(max(progress)) > patience_s:
                return f"{len(held)} requests are held, and none has moved for {patience_s:g} s"
        return None

    def why_not_ready(self) -> str | None:
        if self.phase != "serving":
            return f"the worker is {self.phase}"
        if _since(self._context.broker.failed_at) < _REDIS_SETTLES_S:
            return "Redis does not answer"
        if _since(self._context.broker.refused_at) < _REDIS_SETTLES_S:
            return f"Redis refuses a command: {self._context.broker.refusal}"
        return self.why_not_alive()


def _since(moment: float) -> float:
    return time.monotonic() - moment
