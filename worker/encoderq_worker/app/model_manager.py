"""Loads and unloads a worker's models. The others go on serving meanwhile."""

import weakref
from collections.abc import Sequence
from functools import partial

import structlog

from encoderq_worker.app.frontends import Frontends
from encoderq_worker.app.heartbeat import Heartbeat
from encoderq_worker.backends.base import Backend
from encoderq_worker.backends.devices import Gpu
from encoderq_worker.backends.ranks import Ranks
from encoderq_worker.backends.select import closing_backends, find_gpu, open_backend, open_decoder
from encoderq_worker.backends.seq2seq.base import DecoderBackend
from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import StartupError
from encoderq_worker.core.process import (
    USABLE_CORES,
    collect_garbage,
    default_frontends,
    free_memory_bytes,
)
from encoderq_worker.engine.core import EngineCore
from encoderq_worker.engine.micro_batch import LaneActivity
from encoderq_worker.models.files import weight_files
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.tokenization.tokenizer import Tokenizer

log = structlog.get_logger()

# Of the files' size, on the CPU: FP32 is held twice while it loads, and 16 bits become FP32.
_MEMORY_TO_LOAD = 2


class ModelManager:
    """One thread at a time changes the models. Others read a copy of `models` or `engines`."""

    def __init__(
        self,
        specs: Sequence[ModelSpec],
        config: WorkerConfig,
        name: str,
        broker: Broker,
        heartbeat: Heartbeat,
    ) -> None:
        """Call it before CUDA is used or any thread is started, since it may fork."""
        self._config, self._broker, self._heartbeat = config, broker, heartbeat
        self._gpu = gpu = find_gpu(config)
        self.gpu_uuid = None if isinstance(gpu, str) else gpu.uuid
        self._ranks = Ranks(gpu) if isinstance(gpu, Gpu) and gpu.peers else None
        self._activity = LaneActivity()
        self.models = {spec.name: (spec, Tokenizer(spec)) for spec in specs}
        self.engines: dict[str, EngineCore] = {}
        may_fork = self._processes(on_gpu=self.gpu_uuid is not None) > 0
        self.frontends = Frontends(name, self.models, self.engines, broker, may_fork)

    @property
    def specs(self) -> dict[str, ModelSpec]:
        return {name: spec for name, (spec, _) in self.models.copy().items()}

    def load_first(self) -> int:
        """Load the models that the worker starts with. Give how many front ends get a process."""
        for spec, tokenizer in self.models.values():
            self.engines[spec.name] = self._engine(self._backend(spec, tokenizer))
        on_gpu = [engine.is_on_gpu for engine in self.engines.values()] or [bool(self.gpu_uuid)]
        processes = self._processes(any(on_gpu))
        log.info("chose the number of front ends", frontends=processes, cores=USABLE_CORES)
        return processes

    def start(self) -> None:
        for name, engine in self.engines.items():
            self._start(name, engine)
        self.frontends.start()

    def add(self, spec: ModelSpec, replace: bool) -> None:
        """Serve a model. One of the same name serves until this one has been loaded and checked.

        After an error, call `free_memory`.
        """
        name, ours = spec.name, self.specs.get(spec.name)
        if ours and (ours.fingerprint, ours.revision) == (spec.fingerprint, spec.revision):
            return
        if ours and not replace:
            raise StartupError(f"other weights or settings are served as {name}; add --replace")
        if not replace:
            self._heartbeat.check_may_join([spec])
        self._check_memory(spec)
        tokenizer = Tokenizer(spec)
        backend = self._backend(spec, tokenizer)
        self.remove(name)
        self._start(name, engine := self._engine(backend))
        self.models[name], self.engines[name] = (spec, tokenizer), engine
        try:
            self._broker.retry_forever(lambda: self._heartbeat.add(spec, replace))
        except StartupError:
            self._drop(name)
            raise
        if not self.frontends.add_model(spec, engine.info):
            self.remove(name)
            raise StartupError("a front end could not read the model's files")
        log.info("a model has been added", model=name, revision=spec.revision)

    def remove(self, name: str) -> None:
        """Finish or requeue a model's requests, and give back its threads and memory."""
        if name in self.engines:
            self.frontends.remove_model(name, self._config.drain_s)
            self._heartbeat.remove(name)
            self._drop(name)
            log.info("a model has been removed", model=name)

    def unreadable(self) -> list[str]:
        """The models that a front end lacks, since it started again and could not read them."""
        reports = [report for report in self.frontends.reports() if report.is_ready]
        return [name for name in self.engines if any(name not in x.models for x in reports)]

    def free_memory(self) -> None:
        with closing_backends(self._gpu):
            collect_garbage()

    def _drop(self, name: str) -> None:
        self.engines[name].remove()
        with closing_backends(self._gpu):
            self.models.pop(name, None)
            collect_garbage(weakref.ref(self.engines.pop(name).backend))

    def _backend(self, spec: ModelSpec, tokenizer: Tokenizer) -> Backend | DecoderBackend:
        if spec.has_decoder:
            return open_decoder(spec, tokenizer, self._config, self._gpu)
        return open_backend(spec, tokenizer, self._config, self._gpu, self._ranks)

    def _engine(self, backend: Backend | DecoderBackend) -> EngineCore:
        inbox = self.frontends.new_inbox()
        return EngineCore(backend, self._config.max_reply_bytes, self._activity, inbox)

    def _start(self, name: str, engine: EngineCore) -> None:
        engine.start(name, partial(self.frontends.deliver, name), self._broker.closed)

    def _check_memory(self, spec: ModelSpec) -> None:
        """A GPU refuses memory that it lacks. Linux would kill the worker instead."""
        needed = _MEMORY_TO_LOAD * sum(path.stat().st_size for path in weight_files(spec.folder))
        if self.gpu_uuid is None and needed > (free := free_memory_bytes()):
            raise StartupError(
                f"the model does not fit: loading it takes about {needed / 1e9:,.1f} GB of memory, "
                f"and {free / 1e9:,.1f} GB are free"
            )

    def _processes(self, on_gpu: bool) -> int:
        """How many front ends get a process. On the CPU, the model needs all the cores."""
        if self._config.frontends is not None:
            return self._config.frontends
        return default_frontends(USABLE_CORES) if on_gpu else 0
