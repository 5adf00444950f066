"""Tells producers and other workers that this worker is alive, and what it serves."""

from collections.abc import Sequence
from typing import Any, Literal

import msgpack
import structlog

from encoderq import keys
from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import StartupError
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.tasks import tasks_of

log = structlog.get_logger()

Action = Literal["look", "join", "replace", "stay"]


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
        self, broker: Broker, config: WorkerConfig, name: str, specs: Sequence[ModelSpec]
    ) -> None:
        self._broker = broker
        self._config = config
        self._name = name
        self._specs = {spec.name: spec for spec in specs}
        self._script = broker.script("heartbeat")

    def check_may_join(self) -> None:
        """Refuse early what `join` would refuse, so that no engine is built in vain."""
        if not self._config.replace:
            self._refuse(self._broker.retry_forever(lambda: self._send("look", {})))

    def join(self, reports: dict[str, Any]) -> None:
        reads = self._broker.redis.pipeline(transaction=False)
        fingerprints, descriptions = reads.hgetall(keys.WEIGHTS).hgetall(keys.MODELS).execute()
        self._refuse(self._send("replace" if self._config.replace else "join", reports))
        for name, spec in self._specs.items():
            if fingerprints.get(name.encode()) not in (None, spec.fingerprint.encode()):
                earlier = msgpack.unpackb(descriptions.get(name.encode(), b"\x80"))
                log.warning(
                    "this name was last served with OTHER WEIGHTS OR SETTINGS. Requests that are "
                    "queued for it get our answers, which cannot be compared with earlier ones. "
                    "If that is not meant, stop and choose another name with --model NAME=ID",
                    model=name,
                    earlier_revision=earlier.get("revision"),
                    revision=spec.revision,
                )

    def beat(self, reports: dict[str, Any]) -> dict[str, str]:
        """Publish a heartbeat. Give each replaced model, with a worker that has the new one."""
        replaced = self._send("stay", reports)
        for name in replaced:
            del self._specs[name]
        return replaced

    def leave(self) -> None:
        self._broker.redis.hdel(keys.WORKERS, self._name)

    def _send(self, action: Action, reports: dict[str, Any]) -> dict[str, str]:
        models = {name: spec.fingerprint for name, spec in self._specs.items()}
        arguments = [self._name, msgpack.packb({"models": models, "reports": reports})]
        arguments += [self._config.lease_s * 1000, action]
        for name, spec in self._specs.items():
            precision = reports.get(name, {}).get("precision")
            about = describe(spec, precision, self._config.max_texts)
            arguments += [name, msgpack.packb(about)]
        flat = self._script([keys.WORKERS, keys.MODELS, keys.WEIGHTS], arguments)
        return {a.decode(): b.decode() for a, b in zip(flat[::2], flat[1::2], strict=True)}

    def _refuse(self, rivals: dict[str, str]) -> None:
        for name, rival in rivals.items():
            raise StartupError(
                f"the live worker {rival} serves other weights or settings as {name}, and their "
                "vectors would be mixed with ours. Choose another name with --model NAME=ID, or "
                "take this one over with --replace"
            )
