"""Sums up what tenants use: for this worker's metrics, and in Redis for all workers."""

import threading
from collections.abc import Mapping

import msgpack

from encoderq import keys
from encoderq.tenants import MOST_LABELS, OTHERS, Usage
from encoderq_worker.broker.connection import Broker

SAVE_EVERY_S = 1.0


class UsageTotals:
    def __init__(self, broker: Broker) -> None:
        self._script = broker.script("usage")
        self._lock = threading.Lock()
        self._labels: set[str] = set()
        self._unsaved: dict[str, Usage] = {}
        #: By model and tenant, since the worker started. It is replaced, and never changed.
        self.labelled: dict[tuple[str, str], Usage] = {}

    def add(self, usage: Mapping[tuple[str, str], Usage]) -> None:
        with self._lock:
            labelled = self.labelled.copy()
            for (model, tenant), more in usage.items():
                if len(self._labels) < MOST_LABELS:
                    self._labels.add(tenant)
                label = model, tenant if tenant in self._labels else OTHERS
                labelled[label] = labelled.get(label, Usage()).plus(more)
                self._unsaved[tenant] = self._unsaved.get(tenant, Usage()).plus(more)
            self.labelled = labelled

    def save(self) -> None:
        """What a call that fails was to save is lost, so that nothing is counted twice."""
        with self._lock:
            unsaved, self._unsaved = self._unsaved, {}
        if unsaved:
            self._script([keys.USAGE], [msgpack.packb(unsaved), OTHERS])
