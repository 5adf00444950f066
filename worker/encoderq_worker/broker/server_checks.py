"""What a worker checks of its Redis before it loads a model."""

from typing import Any

import redis
import structlog
from redis.exceptions import NoPermissionError

from encoderq.connection import SOCKET_TIMEOUT_S, connect
from encoderq.redis_url import with_database
from encoderq.retries import retry_outages
from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import StartupError

log = structlog.get_logger()


def check_server(broker: Broker) -> None:
    """Refuse a Redis that cannot work, and warn of one that can lose requests."""
    try:
        info = retry_outages(broker.redis.info, broker.target.patience_s)
        retry_outages(lambda: _check_channels(broker), broker.target.patience_s)
    except redis.RedisError as error:
        raise StartupError(
            f"cannot use Redis at {broker.shown_url}: {error} "
            "Start Redis, or name another with --redis"
        ) from None
    if info.get("cluster_enabled"):
        raise StartupError("Redis Cluster is not supported; use a Redis with one primary")
    if info.get("role") != "master":
        raise StartupError(f"{broker.shown_url} is a replica; use its primary")
    if int(str(info["redis_version"]).partition(".")[0]) < 7:
        raise StartupError(f"Redis is {info['redis_version']}, and 7.0 or later is needed")

    if not info.get("aof_enabled"):
        log.warning("Redis can lose queued requests when it restarts; set appendonly yes")
    if info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction":
        log.warning("Redis may evict requests or replies; set maxmemory-policy noeviction")


def result_database(broker: Broker, config: WorkerConfig) -> int:
    """The number of the database for Celery's results, which must be of this same Redis."""
    if not (given := config.result_backend):
        return broker.database
    try:
        url = with_database(config.redis, int(given)) if given.isdecimal() else given
        with connect(url) as other:
            if _run_id(other) == _run_id(broker.redis):
                return int(other.get_connection_kwargs().get("db", 0))
    except (redis.RedisError, ValueError, TypeError) as error:
        raise StartupError(f"cannot use --result-backend: {error}") from None
    raise StartupError(
        "--result-backend must be a database of the same Redis as --redis, because a result "
        "is stored and its request removed in one step"
    )


def _run_id(connection: Any) -> str:
    return str(connection.info()["run_id"])


def _check_channels(broker: Broker) -> None:
    """Refuse a user without Celery's channels, on which Celery would only reconnect for ever."""
    try:
        with broker.redis.pubsub() as listener:
            listener.psubscribe(f"/{broker.database}.celery.pidbox")
            listener.get_message(timeout=SOCKET_TIMEOUT_S)
    except redis.OutOfMemoryError:
        pass  # a full Redis 8 refuses this, after it has checked the permission
    except NoPermissionError:
        raise StartupError(
            "this Redis user may not use Celery's channels; give it &* with ACL SETUSER"
        ) from None
