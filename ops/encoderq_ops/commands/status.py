"""`encoderq status`."""

import json
import signal
import time
from contextlib import suppress
from typing import Any

import click

from encoderq.connection import connect
from encoderq.retries import OUTAGES
from encoderq_ops import status
from encoderq_ops.flags import flag, redis_flag, served_name

_WATCH_EVERY_S = 2.0


@click.command("status")
@redis_flag
@flag("--watch", is_flag=True, help="Show it again every two seconds, with rates.")
@flag("--json", "as_json", is_flag=True, help="Print JSON, one line each time.")
@flag(
    "--metrics-port",
    type=click.IntRange(1, 65535),
    envvar="ENCODERQ_STATUS_METRICS_PORT",
    help="Serve the queues' /metrics until stopped. No worker needs to be up.",
)
@flag(
    "--metrics-host",
    default="127.0.0.1",
    envvar="ENCODERQ_STATUS_METRICS_HOST",
    help="The address to serve them on.",
)
@flag(
    "--metrics-model",
    multiple=True,
    metavar="NAME",
    callback=lambda context, flag, names: [served_name(context, flag, name) for name in names],
    envvar="ENCODERQ_STATUS_METRICS_MODEL",
    help="Give its figures even before it has a queue, as an autoscaler needs.",
)
def command(
    *,
    redis: str,
    watch: bool,
    as_json: bool,
    metrics_port: int | None,
    metrics_host: str,
    metrics_model: list[str],
) -> None:
    """Show the queues and the live workers."""
    with connect(redis, may_be_replica=True) as connection:
        if metrics_port:
            _serve_metrics(connection, metrics_host, metrics_port, metrics_model)
            return
        earlier = None
        while True:
            try:
                now = status.read(connection)
            except OUTAGES as error:
                if earlier is None:
                    raise
                click.echo(f"Redis does not answer: {error}", err=True)
                time.sleep(_WATCH_EVERY_S)
                continue
            if watch and not as_json:
                click.clear()
            click.echo(json.dumps(now) if as_json else status.render(now, earlier))
            if not watch:
                return
            earlier = now
            time.sleep(_WATCH_EVERY_S)


def _serve_metrics(redis: Any, host: str, port: int, models: list[str]) -> None:
    from encoderq.metrics import http_server
    from encoderq_ops.exporter import Exporter

    try:
        server = http_server(host, port, Exporter(redis, models), {"/live": lambda: None})
    except OSError as error:
        message = f"cannot listen on {host}:{port} (--metrics-port): {error}"
        raise click.ClickException(message) from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.echo(f"Serving /metrics on {host}:{port}.", err=True)
    with server, suppress(KeyboardInterrupt):
        server.serve_forever()
