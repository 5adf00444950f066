"""A front end's pipelines, which come and go with the worker's models."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import structlog

from encoderq.keys import Lane
from encoderq_worker.app.pipeline import Pipeline
from encoderq_worker.core.errors import StartupError
from encoderq_worker.core.inbox import Inbox
from encoderq_worker.core.process import collect_garbage
from encoderq_worker.engine.core import EngineInfo
from encoderq_worker.frontend.context import FrontendContext
from encoderq_worker.frontend.engine_client import EngineClient, Engines
from encoderq_worker.frontend.leases import Leases
from encoderq_worker.frontend.protocols.celery.canvas_app import CanvasApp
from encoderq_worker.frontend.request import Request
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.tokenization.tokenizer import Tokenizer

log = structlog.get_logger()

Models = dict[str, tuple[ModelSpec, Tokenizer]]


class Pipelines:
    """One thread calls `add`, `start` and `remove`, which can take long. Any may call the rest."""

    def __init__(
        self,
        context: FrontendContext,
        lanes: Mapping[Lane, int],
        models: Models,
        engines: Engines,
        new_inbox: Callable[[], Inbox[list[Request]]],
    ) -> None:
        """Set it up. `models` are those that this process has read already."""
        self._context, self._lanes, self._models = context, lanes, models
        self._engines, self._new_inbox = engines, new_inbox
        self._canvas_app = CanvasApp(context)
        # It is replaced, and never changed.
        self._all: list[Pipeline] = []
        self._has_started = False

    def __iter__(self) -> Iterator[Pipeline]:
        return iter(self._all)

    def add(
        self, name: str, info: EngineInfo, unread: ModelSpec | None, stopping: threading.Event
    ) -> None:
        """Serve one of `models`, or else the one that is `unread`, until `stopping` is set."""
        try:
            spec, tokenizer = (replace(unread), Tokenizer(unread)) if unread else self._models[name]
        except (StartupError, OSError) as error:
            log.error("a front end cannot read a model", model=name, error=str(error))
            return
        context = self._context
        context.engines[name] = EngineClient(self._engines, name, info, self._new_inbox)
        added = [
            Pipeline(context, spec, tokenizer, self._canvas_app, stopping, lane=lane, frontends=n)
            for lane, n in self._lanes.items()
        ]
        # Listed first, so that no report leaves out a pipeline that claims.
        self._all = [*self._all, *added]
        for pipeline in added if self._has_started else ():
            pipeline.start()

    def start(self) -> None:
        self._has_started = True
        for pipeline in self._all:
            pipeline.start()

    def remove(self, name: str) -> None:
        """End a model's threads, requeue what it still holds, and free its memory."""
        self._models.pop(name, None)
        if name in self._context.engines:
            collect_garbage(weakref.ref(self._close(name)))

    def _close(self, name: str) -> EngineClient:
        context = self._context
        left = [each for pipeline in self if pipeline.model == name for each in pipeline.remove()]
        context.in_flight.remove(left)
        context.broker.retry_forever(lambda: Leases(context).requeue(left))
        self._all = [pipeline for pipeline in self if pipeline.model != name]
        engine = context.engines.pop(name)
        for inbox in engine.ended.values():
            inbox.close()
        return engine
