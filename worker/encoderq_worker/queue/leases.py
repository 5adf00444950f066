"""Keeps other workers from taking what this one holds, or invites them to."""

from collections import defaultdict
from typing import Literal

from encoderq import keys
from encoderq_worker.queue.host import Host


class Leases:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._script = host.link.script("lease")

    def renew(self) -> None:
        self._apply("renew")

    def hand_back(self) -> None:
        self._apply("hand_back")

    def _apply(self, action: Literal["renew", "hand_back"]) -> None:
        held = defaultdict(list)
        for request in self._host.holdings.snapshot():
            held[request.origin.stream].append(request.origin.entry_id)
        for stream, entry_ids in held.items():
            self._script([stream], [keys.GROUP, self._host.consumer, action, *entry_ids])
