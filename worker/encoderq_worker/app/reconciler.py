"""Makes a worker's models those that `encoderq models` has asked for."""

import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import structlog

from encoderq import desired
from encoderq.desired import Answer, DesiredModel
from encoderq_worker.app.heartbeat import Heartbeat
from encoderq_worker.app.model_manager import ModelManager
from encoderq_worker.backends.base import EngineLost
from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import StartupError
from encoderq_worker.core.threads import Stopped
from encoderq_worker.models.permission import NotPermitted, permitted_source
from encoderq_worker.models.spec import ModelSpec

log = structlog.get_logger()

LOOK_EVERY_S = 0.5
_MOST_WHY_CHARS = 1000
_FIRST_RETRY_S, _LATEST_RETRY_S = 5.0, 600.0


class _Retry(NamedTuple):
    """For a model that has failed, as when a volume or the hub was away for a moment."""

    at: float
    pause_s: float
    #: Not after another worker has taken the name, or the two would take turns.
    may_replace: bool


def first_models(
    specs: Sequence[ModelSpec], asked: Mapping[str, DesiredModel], config: WorkerConfig
) -> list[ModelSpec]:
    """Those of `--model` that have not been removed or replaced since.

    That holds only with `--allow-model`. Any other worker starts as its flags say.
    """

    def is_outdated(spec: ModelSpec) -> bool:
        model = asked.get(spec.name)
        if not (config.allow_model and model and model.overrides_flags):
            return False
        try:
            if model.source is not None:
                permitted_source(model.source, config.allow_model)
        except (NotPermitted, TypeError, ValueError):
            return False
        log.warning(
            "`encoderq models` has removed or replaced this model, so --model is not followed. "
            "To serve it all the same, start with --replace",
            model=spec.name,
        )
        return True

    return [spec for spec in specs if config.replace or not is_outdated(spec)]


class Reconciler:
    """One thread calls `reconcile` again and again. Nothing that Redis holds can end the worker."""

    def __init__(
        self,
        manager: ModelManager,
        heartbeat: Heartbeat,
        broker: Broker,
        config: WorkerConfig,
        at_start: Mapping[str, DesiredModel],
    ) -> None:
        self._manager, self._broker, self._config = manager, broker, config
        self._answers = heartbeat.answers
        # Removals from before the start, which `first_models` has dealt with.
        self._past = [model.id for model in at_start.values() if model.source is None]
        self._replaced: SimpleQueue[tuple[ModelSpec, str]] = SimpleQueue()
        self._retries: dict[str, _Retry] = {}
        #: Whether it has tried all that was asked before the start.
        self.has_caught_up = not any(model.source for model in at_start.values())
        #: Held while a model is loaded or unloaded.
        self.busy = threading.Lock()

    def note_replaced(self, spec: ModelSpec, rival: str) -> None:
        """Have a model unloaded whose name another worker has taken. Any thread may call it."""
        self._replaced.put((spec, rival))

    def reconcile(self) -> None:
        asked = desired.read(self._broker.redis)
        with self.busy:
            while not self._replaced.empty():
                spec, rival = self._replaced.get()
                if self._manager.specs.get(spec.name) is spec:
                    self._unload(spec.name, f"{rival} has taken the name", may_replace=False)
            for name in self._manager.unreadable():
                self._unload(name, "a front end could not read the model's files", may_replace=True)
            for name in self._answers.keys() - asked.keys():
                del self._answers[name]
                self._retries.pop(name, None)
            for name, model in asked.items():
                self._follow(name, model)
        self.has_caught_up = True

    def _follow(self, name: str, model: DesiredModel) -> None:
        if name not in self._answers or self._answers[name].id != model.id:
            self._answers[name] = Answer(model.id, "loading")
            self._retries[name] = _Retry(0, 0, may_replace=True)
        retry = self._retries.get(name)
        if retry and retry.at <= time.monotonic():
            answer = self._apply(name, model, retry.may_replace)
            del self._retries[name]
            self._answers[name] = answer
            if answer.state == "failed":
                pause_s = min(max(2 * retry.pause_s, _FIRST_RETRY_S), _LATEST_RETRY_S)
                self._retries[name] = _Retry(time.monotonic() + pause_s, pause_s, retry.may_replace)

    def _unload(self, name: str, why: str, may_replace: bool) -> None:
        self._manager.remove(name)
        if (answer := self._answers.get(name)) and answer.state == "serving":
            self._answers[name] = Answer(answer.id, "failed", why)
            self._retries[name] = _Retry(time.monotonic(), 0, may_replace)

    def _apply(self, name: str, model: DesiredModel, may_replace: bool) -> Answer:
        if model.source is None:
            if model.id not in self._past:
                self._manager.remove(name)
            return Answer(model.id, "removed")
        try:
            self._add(
                name, model, permitted_source(model.source, self._config.allow_model), may_replace
            )
        except NotPermitted as error:
            log.info("a model is not added", model=name, why=str(error))
            return Answer(model.id, "refused", str(error))
        except (Stopped, EngineLost):
            raise
        except Exception as error:
            is_known = isinstance(error, StartupError)
            why = str(error) if is_known else f"{type(error).__name__}: {error}"
            log.error("a model could not be added", model=name, why=why, exc_info=not is_known)
        else:
            return Answer(model.id, "serving")
        # Only now, since the traceback held what had been loaded.
        self._manager.free_memory()
        return Answer(model.id, "failed", why[:_MOST_WHY_CHARS].encode(errors="replace").decode())

    def _add(self, name: str, model: DesiredModel, source: str, may_replace: bool) -> None:
        max_model_len = model.max_model_len or self._config.max_model_len
        spec = ModelSpec.load(source, name, model.revision)
        spec = spec.adjusted(prompts=model.prompts, max_model_len=max_model_len)
        self._manager.add(spec, model.replace and may_replace)
        # Workers that start later must get the same weights, whatever the hub has by then.
        revision = None if Path(source).is_absolute() else spec.revision
        loaded = model._replace(revision=revision, overrides_flags=True)
        self._broker.retry_forever(lambda: desired.amend(self._broker.redis, name, model, loaded))
