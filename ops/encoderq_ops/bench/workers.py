"""What the workers did during a measurement, from the counts in their heartbeats."""

import time
from collections import Counter
from typing import Any

from encoderq import EncoderqError
from encoderq.presence import STAGES, live_workers

_POLL_S = 0.02
_PATIENCE_S = 30


class Workers:
    def __init__(self, redis: Any, model: str) -> None:
        self._redis = redis
        self._model = model
        self._counts = self._next_counts()

    def describe(self) -> list[dict[str, str]]:
        reports = (beat["reports"][self._model] for beat in self._beats().values())
        return [{"backend": each["backend"], "device": each["device"]} for each in reports]

    def since_last_asked(self, lane: str, seconds: float) -> dict[str, Any]:
        """The workers' figures over `seconds` of load. The times by stage are those of `lane`."""
        before, self._counts = self._counts, self._next_counts()
        done = {name: count - before[name] for name, count in self._counts.items()}
        requests = max(done.get(f"{lane}.requests", 0), 1)
        return {
            "stage_ms": {each: 1000 * done.get(f"{lane}.{each}", 0) / requests for each in STAGES},
            "tokens_a_batch": done["tokens"] / max(done["batches"], 1),
            "idle_share": max(1 - done["busy_s"] / seconds / self._counts["workers"], 0),
        }

    def _beats(self) -> dict[str, dict[str, Any]]:
        beats = live_workers(self._redis)
        return {name: beat for name, beat in beats.items() if self._model in beat["models"]}

    def _next_counts(self) -> Counter[str]:
        """Waits for each worker's next heartbeat, which has all that it has done by now."""
        stale, give_up = self._beats(), time.monotonic() + _PATIENCE_S
        while not (beats := self._beats()) or any(beats.get(n) == b for n, b in stale.items()):
            if time.monotonic() > give_up:
                raise EncoderqError(f"no live worker serves {self._model}")
            time.sleep(_POLL_S)
        counts = Counter(workers=len(beats))
        for beat in beats.values():
            report = beat["reports"][self._model]
            counts.update({name: report[name] for name in ("tokens", "batches", "busy_s")})
            for lane, times in (report["stage_s"] or {}).items():
                counts.update({f"{lane}.{name}": value for name, value in times.items()})
        return counts
