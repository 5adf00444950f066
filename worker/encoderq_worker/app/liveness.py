"""Lets others take over from a killed worker or front end, long before its leases expire."""

import os

from encoderq_worker.broker.connection import Broker

SHOW_ALIVE_EVERY_S = 0.25
# A worker whose connection is cut has this long, less the pause above, to open another.
_ALIVE_MS = 1200


def new_consumer_name(worker: str) -> str:
    """A front end's name in the consumer group. Its form tells claim.lua that we show `Liveness`.

    One that starts again must not pass for the owner of its old leases.
    """
    return f"{worker}:alive-{os.urandom(4).hex()}"


class Liveness:
    """Shows that consumers are alive.

    For each, the worker subscribes to a channel, which ends when its process does, and keeps
    setting a short-lived key of the same name. Only with both gone is it taken for dead: the
    channel covers a worker that stalls, and the key one that reconnects or that Redis will not let
    subscribe.
    """

    def __init__(self, broker: Broker) -> None:
        self._script = broker.script("alive")
        self._subscription = broker.target.connection()
        self._names: list[str] = []

    def show(self, consumers: list[str]) -> None:
        names = [f"encoderq:alive:{consumer}" for consumer in consumers]
        self._script(names, [_ALIVE_MS])
        if names == self._names and self._subscription.is_connected:
            asked = names[:1]  # which changes nothing, and shows that the connection works
        else:
            self._subscription.disconnect()
            asked = self._names = names
        self._subscription.send_all([("SUBSCRIBE", name) for name in asked])
        for _ in asked:
            self._subscription.read_answer()
