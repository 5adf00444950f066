"""`encoderq status`."""

import json
import time

import click

from encoderq.connection import connect
from encoderq.retries import OUTAGES
from encoderq_ops import status
from encoderq_ops.flags import flag, redis_flag

_WATCH_EVERY_S = 2.0


@click.command("status")
@redis_flag
@flag("--watch", is_flag=True, help="Show it again every two seconds, with rates.")
@flag("--json", "as_json", is_flag=True, help="Print JSON, one line each time.")
def command(redis: str, watch: bool, as_json: bool) -> None:
    """Show the queues and the live workers."""
    with connect(redis, may_be_replica=True) as connection:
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
