"""Keeps other workers from taking what this one holds, or invites them to."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from encoderq import keys
from encoderq_worker.frontend.context import WorkerContext

SHOW_ALIVE_EVERY_S = 0.25
# A worker whose connection is cut has this long, less the pause above, to open another.
_ALIVE_MS = 1200


class Leases:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._script = context.broker.script("lease")

    def renew(self) -> None:
        self._apply("renew")

    def requeue(self) -> None:
        self._apply("requeue")

    def requeue_others(self, streams: Iterable[str]) -> None:
        """Release our leases on entries that we do not hold. Only their consumer may call it."""
        self._apply("requeue_others", streams)

    def _apply(
        self, action: Literal["renew", "requeue", "requeue_others"], only: Iterable[str] = ()
    ) -> None:
        held = defaultdict(list)
        for request in self._context.in_flight.snapshot():
            held[request.origin.stream].append(request.origin.entry_id)
        for stream in list(only or held):
            self._script([stream], [keys.GROUP, self._context.consumer_name, action, *held[stream]])


class Liveness:
    """Lets others take over from a killed worker long before its leases expire.

    A worker subscribes to a channel of its own, which ends when its process does, and keeps setting
    a short-lived key of the same name. Only with both gone is it taken for dead: the channel covers
    a worker that stalls, and the key one that reconnects or that Redis will not let subscribe.
    """

    def __init__(self, context: WorkerContext) -> None:
        self._name = f"encoderq:alive:{context.consumer_name}"
        self._script = context.broker.script("alive")
        self._subscription = context.broker.target.connection()

    def show(self) -> None:
        self._script([self._name], [_ALIVE_MS])
        # Subscribing again changes nothing, and shows that the connection works.
        self._subscription.send_command("SUBSCRIBE", self._name)
        self._subscription.read_answer()
