"""`encoderq drop`."""

from itertools import starmap

import click

from encoderq import keys, queues
from encoderq.connection import connect
from encoderq.presence import live_workers, served_models
from encoderq_ops.flags import redis_flag, served_name


@click.command("drop")
@click.argument("name", callback=served_name)
@redis_flag
@click.confirmation_option(prompt="Its queued requests will never be answered. Go on?")
def command(name: str, redis: str) -> None:
    """Delete all tenants' queues of a name that no worker serves, such as a mistyped one."""
    with connect(redis) as connection:
        if name in served_models(live_workers(connection)):
            raise click.ClickException(
                f"a live worker serves {name}; stop it first, or use encoderq models remove"
            )
        found = [queue for queue in queues.search(connection) if queue.model == name]
        depths = queues.depths_of(connection, found).values()
        delayed = [
            f"{keys.envelopes(name, lane)}:{part}"
            for lane in keys.LANES
            for part in ("delayed", "due", "sent", "labels", "by-label")
        ]
        lanes = [(name, lane) for lane in keys.LANES]
        tenants = [*starmap(keys.active_tenants, lanes), *starmap(keys.idle_tenants, lanes)]
        writes = connection.pipeline(transaction=False)
        writes.unlink(*queues.keys_of(found), *delayed, *tenants, keys.tenants(name))
        for names in (keys.MODELS, keys.WEIGHTS, keys.DESIRED):
            writes.hdel(names, name)
        if not any(writes.execute()):
            raise click.ClickException(f"there is no queue for {name}; see encoderq status")
    count = sum(depth.total for depth in depths)
    click.echo(f"Dropped {name}, with {count:,} request(s).")
