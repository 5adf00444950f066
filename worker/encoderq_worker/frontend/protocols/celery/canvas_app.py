"""The Celery app that sends workflows' later steps, and keeps count of chords.

Celery's canvas treats any error as the workflow's own, and can lose it between two writes. So here
it sees no outage: every call is repeated until it works. And it writes through scripts that a full
Redis lets by, since the tasks that fill it can leave only once their next steps are sent.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, Self, TypeVar

import redis
from celery import group, states
from celery.backends.base import SyncBackendMixin
from celery.backends.redis import CHORD_PART_RETURN_LUA
from kombu.exceptions import OperationalError
from kombu.utils.json import dumps
from redis.backoff import NoBackoff
from redis.exceptions import NoPermissionError
from redis.retry import Retry

from encoderq.celery.connections import App, Channel, ResultBackend
from encoderq.connection import lua
from encoderq_worker.broker.connection import Broker
from encoderq_worker.frontend.context import FrontendContext
from encoderq_worker.frontend.protocols.celery.outbox import KeyRefused, Message, Outbox

T = TypeVar("T")

# A chord's last member holds a claim for twice this, and a dead worker's must expire soon.
CLAIM_S = 3
_IGNORE_MEMORY_LIMIT = lua("encoderq", "common") + "ignore_memory_limit()\n"


class _Channel(Channel):
    app: "CanvasApp"  # type: ignore[misc]

    def _put(self, queue: str, message: dict[str, Any], **_options: Any) -> None:
        key = self._q_for_pri(queue, self._get_message_priority(message, reverse=False))
        self.app.outbox.put(Message(key, dumps(message).encode()))

    def _size(self, _queue: str) -> int:
        """Declaring a queue asks for it, and nothing reads it."""
        return 0


class _Backend(SyncBackendMixin, ResultBackend):  # type: ignore[misc]
    """A result backend that subscribes to nothing, runs no task, and overwrites no final state."""

    @cached_property
    def client(self) -> Any:
        return self.app.results_redis

    @cached_property
    def _chord_part_return_script(self) -> Any:
        return self.client.register_script(_IGNORE_MEMORY_LIMIT + CHORD_PART_RETURN_LUA)

    def on_task_call(self, *_args: Any) -> None:
        pass

    def get_state(self, _task_id: str) -> str:
        """Say PENDING, or a second try would not count a failed step towards its chord."""
        return str(states.PENDING)

    def _set_with_state(self, key: bytes, value: bytes, _state: str) -> None:
        self.app.store_once([key], [value, round(self.expires * 1000)], self.client)

    def _set_chord_key(self, key: bytes, value: Any) -> None:
        script = _IGNORE_MEMORY_LIMIT + "redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])"
        self.client.eval(script, 1, key, value, self.chord_expires)

    def _call_task_errbacks(self, request: Any, *_error: Any) -> None:
        if request.errbacks:
            group(request.errbacks, app=self.app).apply_async(
                (request.id,), parent_id=request.id, root_id=request.root_id or request.id
            )


class _ThroughOutages(Retry):
    """Has redis-py repeat a command as `Broker.retry_forever` does."""

    def __init__(self, broker: Broker) -> None:
        super().__init__(NoBackoff(), 0)
        self._broker = broker

    def __deepcopy__(self, _memo: Any) -> Self:
        return self

    def call_with_retry(self, do: Callable[[], T], *_arguments: Any, **_options: Any) -> T:
        return self._broker.retry_forever(do, final=(redis.ResponseError,))


class CanvasApp(App):
    channel_class = _Channel
    backend_class = _Backend

    def __init__(self, context: FrontendContext) -> None:
        config, broker = context.config, context.broker
        super().__init__(
            broker.target,
            broker.target.with_database(context.result_database),
            result_serializer=config.result_serializer,
            result_expires=max(round(config.result_expires), 1),
            result_chord_join_timeout=CLAIM_S,
            broker_connection_timeout=CLAIM_S,
            task_default_queue=config.default_queue,
            task_publish_retry=False,
        )
        self.outbox = Outbox(broker)
        self.results_redis = self.results.client(retry=_ThroughOutages(broker))
        self.store_once = broker.script("result")
        self.amqp.send_task_message = _retrying(self.amqp.send_task_message, broker)
        # It would log the exceptions of chord members, which can quote users' texts.
        for name in ("celery.backends.base", "celery.backends.redis"):
            logging.getLogger(name).disabled = True

    def connect(self) -> None:
        """Opens what the first step would have to wait for, if Redis is there."""
        with suppress(OperationalError, redis.RedisError), self.producer_or_acquire() as producer:
            with producer.channel.conn_or_acquire() as connection:
                connection.ping()
            self.results_redis.ping()

    def _get_backend(self) -> Any:
        return _Backend(app=self)


def _retrying(send: Callable[..., Any], broker: Broker) -> Callable[..., Any]:
    def send_once(producer: Any, *args: Any, **options: Any) -> Any:
        if options.get("serializer") != "msgpack":
            options["serializer"] = "json"
        try:
            return send(producer, *args, **options)
        except OperationalError as error:
            raise redis.ConnectionError(str(error)) from error

    return lambda *args, **options: unless_refused(broker, lambda: send_once(*args, **options))


def unless_refused(broker: Broker, call: Callable[[], T]) -> T:
    """Retry a call for ever, unless Redis refuses one of the workflow's own keys."""

    def once() -> T:
        try:
            return call()
        except redis.ResponseError as error:
            if isinstance(error, NoPermissionError) or "WRONGTYPE" in str(error):
                raise KeyRefused from None
            raise

    return broker.retry_forever(once)
