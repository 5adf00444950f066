"""Tells producers and other workers that this worker is alive, and what it serves."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import structlog

from encoderq import keys
from encoderq.desired import Answer
from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import StartupError
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.monitoring.metrics import Reports
from encoderq_worker.tasks import tasks_of

log = structlog.get_logger()


def describe(spec: ModelSpec, precision: str | None, max_texts: int) -> dict[str, Any]:
    """The public description in `encoderq:models`."""
    return {
        "tasks": list(tasks_of(spec)),
        "dimensions": spec.dimensions,
        "max_tokens": spec.max_tokens,
        "max_texts": max_texts,
        "revision": spec.revision,
        "precision": precision,
        "prompts": sorted(name for name, text in spec.prompts.items() if text),
        "pooling": spec.pooling,
        "labels": list(spec.labels) if "classify" in spec.tasks else [],
    }


class Heartbeat:
    """Publishes our models, and keeps live workers from serving other weights under one name."""

    def __init__(
        self, broker: Broker, config: WorkerConfig, name: str, reports: Callable[[], Reports]
    ) -> None:
        self._broker = broker
        self._config = config
        self._name = name
        self._reports = reports
        self._script = broker.script("heartbeat")
        # So that no beat is sent with the models of a moment ago.
        self._lock = threading.Lock()
        self._specs: dict[str, ModelSpec] = {}
        self._has_left = False
        #: By name, for `encoderq models`.
        self.answers: dict[str, Answer] = {}

    @property
    def has_models(self) -> bool:
        return bool(self._specs)

    def check_may_join(self, specs: Sequence[ModelSpec]) -> None:
        """Refuse early what `join` would refuse, so that no engine is built in vain."""
        _refuse(self._broker.retry_forever(lambda: self._send("look", specs, {})))

    def join(self, specs: Sequence[ModelSpec]) -> None:
        reads = self._broker.redis.pipeline(transaction=False)
        fingerprints, descriptions = reads.hgetall(keys.WEIGHTS).hgetall(keys.MODELS).execute()
        reports = self._reports()
        _refuse(self._send("replace" if self._config.replace else "join", specs, reports))
        self._specs = {spec.name: spec for spec in specs}
        for name, spec in self._specs.items():
            earlier = msgpack.unpackb(descriptions.get(name.encode(), b"\x80"))
            _warn_of_precisions(
                name, earlier.get("precision"), reports.get(name, {}).get("precision")
            )
            if fingerprints.get(name.encode()) not in (None, spec.fingerprint.encode()):
                log.warning(
                    "this name was last served with OTHER WEIGHTS OR SETTINGS. Requests that are "
                    "queued for it get our answers, which cannot be compared with earlier ones. "
                    "If that is not meant, stop and choose another name with --model NAME=ID",
                    model=name,
                    earlier_revision=earlier.get("revision"),
                    revision=spec.revision,
                )

    def add(self, spec: ModelSpec, replace: bool) -> None:
        """Join with one more model."""
        with self._lock:
            action, specs = (
                f"take {spec.name}" if replace else "stay",
                [*self._specs.values(), spec],
            )
            rivals = self._send(action, specs, self._reports())
            _refuse({name: rival for name, rival in rivals.items() if name == spec.name})
            self._specs[spec.name] = spec

    def remove(self, name: str) -> None:
        with self._lock:
            self._specs.pop(name, None)

    def beat(self) -> list[tuple[ModelSpec, str]]:
        """Publish a heartbeat. Give each replaced model, with a worker that has the new one."""
        with self._lock:
            replaced = self._send("stay", list(self._specs.values()), self._reports())
            return [(self._specs.pop(name), rival) for name, rival in replaced.items()]

    def leave(self) -> None:
        self._has_left = True
        self._broker.redis.hdel(keys.WORKERS, self._name)

    def _send(self, action: str, specs: Sequence[ModelSpec], reports: Reports) -> dict[str, str]:
        models = {spec.name: spec.fingerprint for spec in specs}
        beat = {"models": models, "reports": reports, "desired": self.answers.copy()}
        arguments = [self._name, msgpack.packb(beat), self._config.lease_s * 1000]
        arguments.append("look" if self._has_left else action)
        for spec in specs:
            precision = reports.get(spec.name, {}).get("precision")
            about = describe(spec, precision, self._config.max_texts)
            arguments += [spec.name, msgpack.packb(about)]
        flat = self._script([keys.WORKERS, keys.MODELS, keys.WEIGHTS], arguments)
        return {a.decode(): b.decode() for a, b in zip(flat[::2], flat[1::2], strict=True)}


def _warn_of_precisions(name: str, earlier: str | None, ours: str | None) -> None:
    if earlier and ours and earlier != ours and {earlier, ours} & {"fp8", "int8"}:
        log.warning(
            "this name was last served in another precision, and 8-bit answers differ measurably "
            "from others. To keep them apart, choose another name with --model NAME=ID",
            model=name,
            earlier_precision=earlier,
            precision=ours,
        )


def _refuse(rivals: dict[str, str]) -> None:
    for name, rival in rivals.items():
        raise StartupError(
            f"the live worker {rival} serves other weights or settings as {name}, and their "
            "vectors would be mixed with ours. Choose another name with NAME=ID, or take this one "
            "over with --replace"
        )
