"""The Celery app that sends workflows' later steps, and keeps count of chords.

Celery's canvas treats any error as the workflow's own, and can lose it between two writes. So here
it sees no error from Redis: every call is repeated until it works.
"""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import redis
from celery import Celery, group, states
from celery.backends.base import SyncBackendMixin
from celery.backends.redis import RedisBackend
from kombu.exceptions import OperationalError
from redis.backoff import ConstantBackoff
from redis.exceptions import NoPermissionError
from redis.retry import Retry

from encoderq.celery import make_app
from encoderq.connection import connect, with_database
from encoderq_worker.queue.host import Host
from encoderq_worker.queue.link import Link

T = TypeVar("T")

_RETRY_S = 0.1
# A chord's last member holds a claim for twice this, and a dead worker's must lapse soon.
_CLAIM_S = 3


class KeyRefused(Exception):
    """A workflow's queue or chord has a key of another type, or one that our ACL user lacks."""


class _Backend(SyncBackendMixin, RedisBackend):  # type: ignore[misc]
    """It subscribes to nothing, runs no task here, and overwrites no final state."""

    @cached_property
    def client(self) -> Any:
        return self.app.results_redis

    def on_task_call(self, *_args: Any) -> None:
        pass

    def get_state(self, _task_id: str) -> str:
        """Else a second try would not count a failed step towards its chord. None counts twice."""
        return str(states.PENDING)

    def _set_with_state(self, key: bytes, value: bytes, _state: str) -> None:
        self.app.store_once([key], [value, round(self.expires * 1000)], self.client)

    def _call_task_errbacks(self, request: Any, *_error: Any) -> None:
        if request.errbacks:
            group(request.errbacks, app=self.app).apply_async(
                (request.id,), parent_id=request.id, root_id=request.root_id or request.id
            )


def make_canvas_app(host: Host) -> Celery:
    config = host.config
    app = make_app(
        config.redis,
        result_serializer=config.result_serializer,
        result_expires=max(round(config.result_expires), 1),
        result_chord_join_timeout=_CLAIM_S,
        broker_connection_timeout=_CLAIM_S,
        task_default_queue=config.default_queue,
        task_publish_retry=False,
    )
    app.backend_cls = _Backend
    app.results_redis = connect(
        with_database(config.redis, host.result_database), Retry(ConstantBackoff(_RETRY_S), -1)
    )
    app.store_once = host.link.script("result")
    app.amqp.send_task_message = _persistent(app.amqp.send_task_message, host)
    # It would log the exceptions of chord members, which can quote users' texts.
    for name in ("celery.backends.base", "celery.backends.redis"):
        logging.getLogger(name).disabled = True
    return app


def _persistent(send: Callable[..., Any], host: Host) -> Callable[..., Any]:
    def send_once(producer: Any, *args: Any, **options: Any) -> Any:
        if options.get("serializer") != "msgpack":
            options["serializer"] = "json"
        try:
            return send(producer, *args, **options)
        except OperationalError as error:
            raise redis.ConnectionError(str(error)) from error

    return lambda *args, **options: unless_refused(host.link, lambda: send_once(*args, **options))


def unless_refused(link: Link, call: Callable[[], T]) -> T:
    """As `Link.persist`, but a workflow names keys of its own, which Redis may always refuse."""

    def once() -> T:
        try:
            return call()
        except redis.ResponseError as error:
            if isinstance(error, NoPermissionError) or "WRONGTYPE" in str(error):
                raise KeyRefused from None
            raise

    return link.persist(once)
