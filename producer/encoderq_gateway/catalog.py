"""The models that workers serve, as Redis told of them a moment ago."""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import Any

import msgpack
import redis

from encoderq.presence import ASK_FOR_HEARTBEATS, ASK_FOR_MODELS, read_heartbeats, served_models
from encoderq_gateway.dispatcher import GatewayDispatcher
from encoderq_gateway.errors import HttpError, invalid

# What is older than the first is read again, and older than the second is not used meanwhile.
_FRESH_S, _USABLE_S = 1.0, 3.0


@dataclass(frozen=True)
class Model:
    """A name that has been served. `about` is its description in `encoderq:models`."""

    name: str
    about: dict[str, Any]
    is_live: bool


class Catalog:
    """Chooses a request's model. One whose workers are away still counts: its requests wait."""

    def __init__(self, dispatcher: GatewayDispatcher, defaults: tuple[str, ...]) -> None:
        self._dispatcher = dispatcher
        self._defaults = defaults
        self._models: dict[str, Model] = {}
        self._read_at = -math.inf
        self._reading: asyncio.Task[None] | None = None

    async def live(self, give_up: float) -> list[Model]:
        await self._refresh(give_up)
        return [model for model in self._models.values() if model.is_live]

    async def find(self, name: str | None, tasks: tuple[str, ...], give_up: float) -> Model:
        """The model of this name or id, or else the default of the first task that has one."""
        if (age_s := time.monotonic() - self._read_at) < _USABLE_S:
            if age_s > _FRESH_S:
                self._start_reading()
            try:
                return self._choose(name, tasks)
            except HttpError:
                pass  # a worker may have just started
        await self._refresh(give_up)
        return self._choose(name, tasks)

    def _choose(self, name: str | None, tasks: tuple[str, ...]) -> Model:
        if name:
            return self._named(name.rpartition("/")[2])
        for task in tasks:
            # A default holds also while it is away, or callers would get another model's vectors.
            for model in (self._named(each, " (--default-model)") for each in self._defaults):
                if task in model.about["tasks"]:
                    return model
            able = [model for model in self._models.values() if task in model.about["tasks"]]
            if len(able := [model for model in able if model.is_live] or able) > 1:
                raise invalid(
                    f"{', '.join(model.name for model in able)} can each do {task}; name one as "
                    "model, or start the gateway with --default-model"
                )
            if able:
                return able[0]
        message = f"no model can do {' or '.join(tasks)}; {self._served()}"
        raise HttpError(404, "model_not_found", message)

    def _named(self, name: str, origin: str = "") -> Model:
        if name not in self._models:
            message = f"there is no model {name[:128]!a}{origin}; {self._served()}"
            raise HttpError(404, "model_not_found", message)
        return self._models[name]

    def _served(self) -> str:
        names = ", ".join(name for name, model in self._models.items() if model.is_live)
        return f"served are: {names}" if names else "no worker is alive"

    def _start_reading(self) -> asyncio.Task[None]:
        """Read Redis, once for all who ask meanwhile."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
            self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._reading

    async def _refresh(self, give_up: float) -> None:
        reading = self._start_reading()
        await asyncio.wait([reading], timeout=max(give_up - time.monotonic(), _FRESH_S))
        if not reading.done():
            raise redis.TimeoutError("Redis refuses the connection, or does not answer")
        reading.result()

    async def _read(self) -> None:
        ask = self._dispatcher.execute
        beats, (_, flat) = await asyncio.gather(ask(ASK_FOR_HEARTBEATS), ask(ASK_FOR_MODELS))
        self._dispatcher.served = live = served_models(read_heartbeats(beats))
        described = sorted(zip(map(bytes.decode, flat[::2]), flat[1::2], strict=True))
        self._models = {x: Model(x, msgpack.unpackb(about), x in live) for x, about in described}
        self._read_at = time.monotonic()
