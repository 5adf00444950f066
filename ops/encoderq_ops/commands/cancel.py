"""`encoderq cancel`."""

import click

from encoderq import cancels
from encoderq.connection import RedisTarget
from encoderq_ops.flags import flag, redis_flag


@click.command("cancel")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@flag("--job", metavar="NAME", help="Cancel all requests sent so far with this label.")
@redis_flag
def command(ids: tuple[str, ...], job: str | None, redis: str) -> None:
    """Cancel requests. No worker needs to be up."""
    if not ids and not job:
        raise click.UsageError("give one or more ids, or --job NAME")
    target = RedisTarget(redis)
    with target.client() as connection:
        for line in cancels.store_and_describe(connection, ids, job, target.patience_s):
            click.echo(line)
