"""`encoderq cancel`."""

import click

from encoderq import Client
from encoderq_ops.flags import flag, redis_flag


@click.command("cancel")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@flag("--job", metavar="NAME", help="Cancel all requests sent so far with this label.")
@redis_flag
def command(ids: tuple[str, ...], job: str | None, redis: str) -> None:
    """Cancel requests. No worker needs to be up."""
    if not ids and not job:
        raise click.UsageError("give one or more ids, or --job NAME")
    with Client(redis, reconnect_s=0) as client:
        if ids:
            client.cancel(*ids)
            click.echo(f"Stored a cancel for {len(ids)} request(s).")
        if job:
            client.cancel_job(job)
            click.echo(f"Stored a cancel for the job {job!r}.")
