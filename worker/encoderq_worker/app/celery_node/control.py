"""Our answers to `celery control`, in place of the stock ones."""

from typing import Any

from celery.utils.functional import maybe_list
from celery.worker.control import control_command, nok, ok

from encoderq import cancels
from encoderq.retries import retry_outages
from encoderq_worker.broker.connection import Broker
from encoderq_worker.frontend.protocols.celery.envelope import stamp_labels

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
    """Stock Celery keeps revokes in memory, and forgets them when it restarts. Ours are cancels.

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
