"""Tells producers and other workers that this worker is alive, and what it serves."""

from collections.abc import Sequence
from typing import Any

import msgpack

from encoderq import keys
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.queue.host import Host
from encoderq_worker.tasks import tasks_of


def describe(spec: ModelSpec) -> dict[str, Any]:
    """The public description in `encoderq:models`."""
    return {
        "tasks": list(tasks_of(spec)),
        "dimensions": spec.dimensions,
        "max_tokens": spec.max_tokens,
        "revision": spec.revision,
    }


class Heartbeat:
    def __init__(self, host: Host, specs: Sequence[ModelSpec]) -> None:
        self._host = host
        self._specs = specs
        self._script = host.link.script("heartbeat")

    def beat(self, reports: dict[str, Any]) -> None:
        models = {spec.name: spec.fingerprint for spec in self._specs}
        arguments = [self._host.name, msgpack.packb({"models": models, "reports": reports})]
        arguments.append(self._host.config.lease_s * 1000)
        for spec in self._specs:
            arguments += [spec.name, msgpack.packb(describe(spec))]
        self._script([keys.WORKERS, keys.MODELS], arguments)

    def leave(self) -> None:
        self._host.link.redis.hdel(keys.WORKERS, self._host.name)
