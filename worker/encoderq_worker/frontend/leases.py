"""Keeps other consumers from taking what this front end holds, or invites them to."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

import msgpack

from encoderq import keys
from encoderq_worker.frontend.context import FrontendContext
from encoderq_worker.frontend.request import Request

RENEWALS_A_LEASE = 7


class Leases:
    def __init__(self, context: FrontendContext) -> None:
        self._context = context
        self._script = context.broker.script("lease")

    def renew(self) -> None:
        self._apply("renew", self._context.in_flight.snapshot())

    def requeue(self, requests: list[Request]) -> None:
        self._apply("requeue", requests)

    def requeue_others(self, streams: Iterable[str]) -> None:
        """Release our leases on entries that we do not hold. Only their consumer may call it."""
        self._apply("requeue_others", self._context.in_flight.snapshot(), streams)

    def _apply(
        self,
        action: Literal["renew", "requeue", "requeue_others"],
        requests: list[Request],
        only: Iterable[str] = (),
    ) -> None:
        held = defaultdict(list)
        for request in requests:
            held[request.origin.stream].append(request.origin.entry_id)
        if streams := list(only or held):
            entry_ids = msgpack.packb([held[stream] for stream in streams])
            self._script(streams, [keys.GROUP, self._context.consumer_name, action, entry_ids])
