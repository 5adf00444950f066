"""Our answers to `celery control` and `celery inspect`, in place of the stock ones."""

from typing import Any

from celery.utils.functional import maybe_list
from celery.worker.control import control_command, ok

from encoderq import cancels
from encoderq_worker.service import Service


def install_commands(service: Service) -> None:
    """Stock Celery keeps revokes in memory, and forgets them when it restarts. Ours are cancels.

    There is no process to signal, so `terminate` and `revoke` are the same. A broadcast also brings
    other apps' revokes, so nothing is written to the result backend here.
    """
    redis = service.host.link.redis

    def revoke(_state: Any, task_id: Any, **_options: Any) -> Any:
        ids = [each for each in maybe_list(task_id) or [] if isinstance(each, str)]
        cancels.store(redis, "id", ids)
        return ok(f"tasks {set(ids)} flagged as revoked")

    for name in ("revoke", "terminate"):
        control_command(name=name)(revoke)
