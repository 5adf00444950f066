"""A Celery app whose broker and result backend use encoderq's connections to Redis."""

import time
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar
from urllib.parse import quote, urlencode

import kombu
import redis
from celery import Celery
from celery.app.amqp import AMQP
from celery.backends.redis import RedisBackend, ResultConsumer
from kombu.connection import ConnectionPool
from kombu.transport import redis as kombu_redis

from encoderq.connection import RedisTarget

# A connection that only listens is pinged this often, and opened again after two missed answers.
_PING_S = 3
_LONGEST_QUIET_S = 5.0
_FULL_PAUSE_S = 0.25
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")


def celery_url(target: RedisTarget) -> str:
    """The URL as Celery spells it. Only Flower's Broker page connects by it."""
    parsed, options = target.parsed, target.parsed.options
    user, password = (quote(options.get(name, ""), safe="") for name in ("username", "password"))
    login = f"{user}:{password}@" if password else ""
    if parsed.scheme == "unix":
        return (
            f"redis+socket://{login}{quote(options.get('path', ''))}?virtual_host={target.database}"
        )
    own = options.get("host", "localhost"), options.get("port", 6379)
    host, port = parsed.sentinels[0] if parsed.sentinels else own
    place = f"{login}{f'[{host}]' if ':' in host else host}:{port}/{target.database}"
    if parsed.sentinels:
        return f"sentinel://{place}"
    query = urlencode(tls_options(target))
    return f"{parsed.scheme}://{place}?{query}".removesuffix("?")


def tls_options(target: RedisTarget) -> dict[str, str]:
    """Give the TLS options for Celery, which by default would trust any certificate."""
    given = {name: value for name, value in target.parsed.options.items() if name in _TLS_OPTIONS}
    return {"ssl_cert_reqs": "required", **given} if target.parsed.scheme == "rediss" else {}


class Channel(kombu_redis.Channel):  # type: ignore[misc]
    """kombu's channel on our connections. It can start while Redis is full."""

    app: ClassVar["App"]
    # Nothing is consumed that needs it, and it writes to keys that other apps share.
    ack_emulation = False

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        options = self.app.broker.pool_options(db=self.app.broker.database)
        if not asynchronous:
            return options
        channel = self
        base: Any = options["connection_class"]

        class Polled(base):  # type: ignore[misc]
            """Tells kombu when its socket is closed, so that kombu stops polling it."""

            def disconnect(self, *arguments: Any, **more: Any) -> None:
                super().disconnect(*arguments, **more)
                if getattr(channel, "_registered", True):
                    channel._on_connection_disconnect(self)

        return options | {"connection_class": Polled, "health_check_interval": _PING_S}

    def _queue_bind(self, *arguments: Any) -> None:
        # Broadcasts and default exchanges do not read the table that a full Redis refuses.
        with suppress(redis.OutOfMemoryError):
            super()._queue_bind(*arguments)

    def _size(self, queue: str) -> int:
        # kombu asks in a transaction, which a full Redis 7 refuses even if it only reads.
        with self.conn_or_acquire() as client:
            reads = client.pipeline(transaction=False)
            for priority in self.priority_steps:
                reads.llen(self._q_for_pri(queue, priority))
            return sum(reads.execute())

    def _receive_one(self, subscription: Any) -> Any:
        try:
            return super()._receive_one(subscription)
        except redis.OutOfMemoryError:
            # A full Redis 8 refuses subscriptions. kombu tries again in its loop's next turn.
            time.sleep(_FULL_PAUSE_S)
            self._in_listen = None
            return None


class _ResultConsumer(ResultConsumer):  # type: ignore[misc]
    """Subscribes anew after a quiet wait. Celery's own never notices a silent connection."""

    _quiet_s = 0.0

    def on_state_change(self, *arguments: Any) -> None:
        self._quiet_s = 0.0
        super().on_state_change(*arguments)

    def drain_events(self, timeout: float | None = None) -> None:
        if self._quiet_s >= _LONGEST_QUIET_S:
            self._quiet_s = 0.0
            with self.reconnect_on_error():
                raise redis.TimeoutError("no result has come")
            return
        start = time.monotonic()
        super().drain_events(timeout)
        self._quiet_s += time.monotonic() - start


class ResultBackend(RedisBackend):  # type: ignore[misc]
    """Celery's result backend on our connections."""

    ResultConsumer = _ResultConsumer

    def get(self, key: bytes) -> Any:
        # Celery retries only its writes.
        return self.ensure(super().get, (key,))

    def mget(self, keys: list[bytes]) -> Any:
        return self.ensure(super().mget, (keys,))

    def _get_pool(self, **_options: Any) -> Any:
        return redis.ConnectionPool(**self.app.results.pool_options())


class App(Celery):  # type: ignore[misc]
    """A Celery app on our connections, unless Celery's own flags or variables name others."""

    channel_class: ClassVar[type[Channel]] = Channel
    backend_class: ClassVar[type[ResultBackend]] = ResultBackend

    def __init__(self, broker: RedisTarget, results: RedisTarget, **settings: Any) -> None:
        super().__init__("encoderq", set_as_current=False)
        self.broker, self.results = broker, results
        # kombu shares a pool among connections whose settings are equal, whatever their class.
        options: dict[str, Any] = {"health_check_interval": _PING_S, "encoderq_app": id(self)}
        if broker.parsed.sentinels:
            options["master_name"] = broker.parsed.service
        self.conf.update(
            broker_url=celery_url(broker),
            broker_transport_options=options,
            result_backend=celery_url(results),
            accept_content=["json"],
            result_accept_content=["json", "msgpack"],
            **settings,
        )

    @property
    def has_own_broker(self) -> bool:
        return bool(self.conf.broker_url == celery_url(self.broker))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.broker, self.results)

    @cached_property
    def amqp(self) -> Any:
        made, ours, url = AMQP(self), _connection_class(self), celery_url(self.broker)

        def connection(given: str, *arguments: Any, **options: Any) -> Any:
            return (ours if given == url else kombu.Connection)(given, *arguments, **options)

        made.Connection = connection
        return made

    def _get_backend(self) -> Any:
        if self.conf.result_backend == celery_url(self.results):
            return self.backend_class(app=self)
        return super()._get_backend()


def _connection_class(app: App) -> type:
    class Transport(kombu_redis.Transport):  # type: ignore[misc]
        Channel = type("Channel", (app.channel_class,), {"app": app})

    class Connection(kombu.Connection):  # type: ignore[misc]
        def get_transport_cls(self) -> type:
            return Transport

        def _ensure_connection(
            self, errback: Any = None, max_retries: Any = None, *_pauses: Any, **options: Any
        ) -> Any:
            # kombu's own pauses grow to 30 s.
            options |= {"interval_start": 0.25, "interval_step": 0.25, "interval_max": 1.5}
            return super()._ensure_connection(errback, max_retries, **options)

        def Pool(self, limit: int | None = None, **_options: Any) -> Any:  # noqa: N802
            return Pool(self, limit)

    theirs = getattr(kombu.connection, "PooledConnection", None)
    pooled = theirs and type("Pooled", (theirs, Connection), {})

    class Pool(ConnectionPool):  # type: ignore[misc]
        def new(self) -> Any:
            """Later versions of kombu make a connection of their own class, and forget ours."""
            if pooled is None:
                return super().new()
            return pooled(self, **dict(self.connection._info(resolve=False)))

    return Connection
