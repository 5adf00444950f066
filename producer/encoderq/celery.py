"""The app for `celery -A encoderq.celery` and Flower. `ENCODERQ_REDIS` names its Redis."""

import os
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import click
from celery import Celery, bootsteps
from kombu.exceptions import OperationalError
from redis import RedisError

from encoderq import cancels
from encoderq.connection import default_url, with_database


def celery_url(url: str) -> str:
    """A redis-py URL as Celery spells it."""
    parts = urlsplit(url)
    query = dict(reversed(parse_qsl(parts.query)))  # the first of a name counts
    database = query.pop("db", None)
    user, password = (quote(query.pop(name, ""), safe="") for name in ("username", "password"))
    netloc = f"{user}:{password}@{parts.netloc}" if password else parts.netloc
    if parts.scheme == "unix":
        return f"redis+socket://{netloc}{parts.path}?virtual_host={database or 0}"
    # Celery takes the TLS options and no others, and unlike redis-py would trust any certificate.
    tls = {name: value for name, value in query.items() if name.startswith("ssl_")}
    options = urlencode({"ssl_cert_reqs": "required", **tls}) if parts.scheme == "rediss" else ""
    path = f"/{database}" if database else parts.path or "/0"
    return f"{parts.scheme}://{netloc}{path}?{options}".removesuffix("?")


def make_app(url: str, result_url: str | None = None, **settings: Any) -> Celery:
    made = Celery("encoderq", set_as_current=False)
    made.conf.update(
        broker_url=celery_url(url),
        result_backend=celery_url(result_url or url),
        accept_content=["json"],
        result_accept_content=["json", "msgpack"],
        **settings,
    )
    return made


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
        with context.obj.app.connection_for_write() as broker:
            if broker.transport.driver_type != "redis":
                raise click.ClickException("this app's broker is not Redis; use -A encoderq.celery")
            redis = broker.ensure_connection(max_retries=0).default_channel.client
            for line in cancels.store_and_describe(redis, ids, job):
                click.echo(line)
    except (OperationalError, RedisError) as error:
        raise click.ClickException(f"cannot use Redis (see ENCODERQ_REDIS): {error}") from None


def _result_url() -> str | None:
    given = os.environ.get("ENCODERQ_RESULT_BACKEND", "")
    return with_database(default_url(), int(given)) if given.isdecimal() else given or None


app = make_app(default_url(), _result_url())
app.steps["worker"].add(_RefuseStockWorker)
