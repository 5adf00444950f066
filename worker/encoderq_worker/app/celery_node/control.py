"""Our answers to `celery control` and `celery inspect`, in place of the stock ones."""

import os
import time
from typing import Any

from celery.utils.functional import maybe_list
from celery.worker.control import control_command, inspect_command, nok, ok
from kombu import Exchange, Queue

from encoderq import cancels, keys
from encoderq.redis_url import without_secrets
from encoderq.retries import retry_outages
from encoderq_worker.app.worker import Worker
from encoderq_worker.broker.connection import Broker
from encoderq_worker.engine.request import Stage
from encoderq_worker.frontend.protocols.celery.envelope import stamp_labels
from encoderq_worker.frontend.protocols.celery.protocol import TASK_PREFIX
from encoderq_worker.monitoring.reports import HeldRequest
from encoderq_worker.tasks import tasks_of

_PATIENCE_S = 15
# Another app's broadcast reaches us too, and `add_consumer` would have us take that app's tasks.
_NOT_FOR_US = (
    "add_consumer",
    "autoscale",
    "cancel_consumer",
    "pool_grow",
    "pool_restart",
    "pool_shrink",
    "rate_limit",
    "time_limit",
)


def install_control(broker: Broker) -> None:
    """Replace Celery's control and inspect commands with ours.

    There is no process to signal, so `terminate` and `revoke` are the same. A broadcast also brings
    other apps' revokes, so nothing is written to the result backend here.
    """

    def store(field: str, values: list[Any]) -> list[str]:
        texts = [value for value in values if isinstance(value, str) and value]
        encoded = [text.encode(errors="replace") for text in texts]
        if encoded:
            retry_outages(lambda: cancels.store(broker.redis, field, encoded), _PATIENCE_S)
        return texts

    def revoke(_state: Any, task_id: Any, **_options: Any) -> Any:
        return ok(f"tasks {set(store('id', maybe_list(task_id) or []))} flagged as revoked")

    def revoke_by_stamped_headers(_state: Any, headers: Any, **_options: Any) -> Any:
        stamps = (
            headers.items() if isinstance(headers, dict) else [h.split("=", 1) for h in headers]
        )
        for header, values in stamps:
            store("stamp", stamp_labels(header, values))
            # The native protocol has no stamps, but it has this.
            if header == "job":
                store("job", maybe_list(values) or [])
        return ok(f"headers {headers} flagged as revoked")

    def refuse(_state: Any, **_options: Any) -> Any:
        return nok("an encoderq worker has no pool, and its queues follow from its --model flags")

    control_command()(revoke)
    control_command(name="terminate")(revoke)
    control_command()(revoke_by_stamped_headers)
    for name in _NOT_FOR_US:
        control_command(name=name)(refuse)


_MOST_REVOKED = 10_000


class Inspection:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def install(self) -> None:
        for name in ("active_queues", "query_task", "registered", "revoked", "stats"):
            inspect_command(name=name)(getattr(self, name))
        inspect_command(name="active")(lambda _state, **_: self._held("active"))
        inspect_command(name="reserved")(lambda _state, **_: self._held("reserved"))

    def active_queues(self, _state: Any) -> list[dict[str, Any]]:
        """List our queues, but no stream: Flower calls LLEN on each, and fails on a stream."""
        names = map(keys.celery_queue, self._worker.specs)
        return [dict(Queue(name, Exchange(name), name).as_dict(recurse=True)) for name in names]

    def query_task(self, _state: Any, ids: Any, **_options: Any) -> dict[str, Any]:
        wanted = set(maybe_list(ids))
        return {
            request.id: (_standing(request), self._info(request))
            for request in self._worker.frontends.held_requests()
            if request.id in wanted
        }

    def registered(self, _state: Any, **_options: Any) -> list[str]:
        specs = self._worker.specs.values()
        return sorted({TASK_PREFIX + task for spec in specs for task in tasks_of(spec)})

    def revoked(self, _state: Any, **_options: Any) -> list[str]:
        newest = self._worker.broker.redis.xrevrange(keys.CANCELS, count=_MOST_REVOKED)
        ids = (fields[b"id"].decode(errors="replace") for _, fields in newest if b"id" in fields)
        return list(dict.fromkeys(ids))

    def stats(self, state: Any, **_options: Any) -> dict[str, Any]:
        reports = self._worker.reports(iterations=True)
        total = self._worker.totals.counts.by_task()
        stock = state.consumer.controller.stats()
        # For a unix socket this is the whole URL, with its password.
        if "://" in (address := stock["broker"].get("hostname") or ""):
            stock["broker"]["hostname"] = without_secrets(address)
        return {
            **stock,
            "total": {TASK_PREFIX + task: count for task, count in total.items()},
            "encoderq": reports,
        }

    def _held(self, standing: str) -> list[dict[str, Any]]:
        held = self._worker.frontends.held_requests()
        return [self._info(request) for request in held if _standing(request) == standing]

    def _info(self, request: HeldRequest) -> dict[str, Any]:
        started_at = request.started_at and request.started_at + time.time() - time.monotonic()
        queue = keys.celery_queue(request.sizes["model"])
        return {
            "id": request.id,
            "name": request.task_name,
            "type": request.task_name,
            "args": [],
            "kwargs": request.sizes,
            "hostname": self._worker.name,
            "time_start": started_at or None,
            "acknowledged": False,
            "delivery_info": {"exchange": "", "routing_key": queue},
            "worker_pid": os.getpid(),
        }


def _standing(request: HeldRequest) -> str:
    return {Stage.ENDED: "ready", Stage.RUNNING: "active"}.get(request.stage, "reserved")
