"""The app for `celery -A encoderq.celery` and Flower. `ENCODERQ_REDIS` names its Redis."""

import os
from functools import cache
from typing import Any

import click
from celery import Celery, bootsteps
from kombu.exceptions import OperationalError
from redis import RedisError

from encoderq import cancels
from encoderq.celery.connections import App, tls_options
from encoderq.connection import RedisTarget
from encoderq.redis_url import BadUrl, default_url


def make_app(url: str, result_url: str | None = None, **settings: Any) -> Celery:
    broker = RedisTarget(url)
    return App(broker, RedisTarget(result_url) if result_url else broker, **settings)


class _RefuseStockWorker(bootsteps.Step):  # type: ignore[misc]
    def __init__(self, *_args: Any, **_options: Any) -> None:
        raise SystemExit(
            "This app has no tasks for `celery worker` to run, and a GPU needs a single owner. "
            "Start a worker with: encoderq worker --model ID"
        )


@click.command("revoke")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--job", metavar="NAME", help="Revoke all requests sent so far with this label.")
@click.pass_context
def revoke(context: click.Context, ids: tuple[str, ...], job: str | None) -> None:
    """Revoke encoderq's requests. No worker needs to be up."""
    if not ids and not job:
        raise click.UsageError("give one or more ids, or --job NAME")
    try:
        if isinstance(their_app := context.obj.app, App) and their_app.has_own_broker:
            with their_app.broker.client() as redis:
                lines = [*cancels.store_and_describe(redis, ids, job, their_app.broker.patience_s)]
        else:
            with their_app.connection_for_write() as broker:
                if broker.transport.driver_type != "redis":
                    message = "this app's broker is not Redis; use -A encoderq.celery"
                    raise click.ClickException(message)
                redis = broker.ensure_connection(max_retries=0).default_channel.client
                lines = [*cancels.store_and_describe(redis, ids, job, 0)]
    except (OperationalError, RedisError) as error:
        raise click.ClickException(f"cannot use Redis (see ENCODERQ_REDIS): {error}") from None
    click.echo("\n".join(lines))


@cache
def _make_default_app() -> Celery:
    broker = results = RedisTarget(default_url())
    if given := os.environ.get("ENCODERQ_RESULT_BACKEND"):
        results = broker.with_database(int(given)) if given.isdecimal() else RedisTarget(given)
    made = App(broker, results)
    made.steps["worker"].add(_RefuseStockWorker)
    if broker.parsed.sentinels:  # Flower's Broker page asks a Sentinel by itself
        tls = tls_options(broker)
        login = {**broker.parsed.sentinel_login, "ssl": bool(tls), **tls}
        made.conf.broker_transport_options["sentinel_kwargs"] = login
        made.conf.broker_use_ssl = tls or False
    return made


def __getattr__(name: str) -> Celery:
    """Make `app` at first use, since every `celery` command imports this module for `revoke`."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return _make_default_app()
    except BadUrl as error:
        raise SystemExit(f"Error: ENCODERQ_REDIS or ENCODERQ_RESULT_BACKEND: {error}") from None
