"""`encoderq dead`."""

import json
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

import click

from encoderq import keys
from encoderq.connection import connect, lua
from encoderq_ops.flags import flag, flags, redis_flag
from encoderq_ops.status import table

_chosen = flags(
    click.argument("entries", nargs=-1, metavar="[ENTRY]..."),
    click.option("--all", "everything", is_flag=True, help="Every entry."),
    redis_flag,
)


@click.group("dead")
def command() -> None:
    """List, replay or purge the entries of the dead-letter stream."""


@command.command("list")
@redis_flag
@flag("--json", "as_json", is_flag=True, help="Print JSON Lines.")
def list_entries(redis: str, as_json: bool) -> None:
    """Show each entry and why it is there, without its content."""
    with connect(redis) as connection:
        rows = list(_read(connection))
    if as_json:
        for row in rows:
            click.echo(json.dumps(row))
    else:
        heads = list(rows[0]) if rows else []
        click.echo(table(heads, [list(map(str, row.values())) for row in rows]) or "None.")


@command.command()
@_chosen
def replay(entries: tuple[str, ...], everything: bool, redis: str) -> None:
    """Put entries back in their queues, to be answered anew."""
    with connect(redis) as connection:
        script = connection.register_script(lua("encoderq_ops", "replay"))
        results = {e: script([keys.DEAD], [e]) for e in _choose(connection, entries, everything)}
    click.echo(f"Replayed {list(results.values()).count(1)}.")
    causes = {0: "is not in the dead stream", -1: "was too large to be kept whole"}
    if failed := [f"{entry} {causes[code]}" for entry, code in results.items() if code != 1]:
        raise click.ClickException("; ".join(failed))


@command.command()
@_chosen
def purge(entries: tuple[str, ...], everything: bool, redis: str) -> None:
    """Delete entries."""
    with connect(redis) as connection:
        chosen = _choose(connection, entries, everything)
        click.echo(f"Purged {connection.xdel(keys.DEAD, *chosen) if chosen else 0}.")


def _choose(connection: Any, entries: tuple[str, ...], everything: bool) -> list[str]:
    if bool(entries) == everything:
        raise click.UsageError("give either entries, as `encoderq dead list` shows them, or --all")
    for entry in entries:
        if not re.fullmatch(r"[0-9]{1,18}-[0-9]{1,18}", entry):
            raise click.UsageError(f"{entry!r} is not an entry, which looks like 1767225600000-0")
    return [row["entry"] for row in _read(connection)] if everything else [*dict.fromkeys(entries)]


def _read(connection: Any) -> Iterator[dict[str, Any]]:
    """Read the dead letters one at a time, since each can be as large as a request."""
    after = "-"
    while found := connection.xrange(keys.DEAD, after, count=1):
        entry, fields = found[0][0].decode(), found[0][1]
        moment = datetime.fromtimestamp(int(entry.partition("-")[0]) // 1000, timezone.utc)
        yield {
            "entry": entry,
            "time": moment.isoformat(),
            "stream": fields.get(b"stream", b"").decode(errors="replace"),
            "bytes": sum(len(v) for name, v in fields.items() if name.startswith(b"field:")),
            "why": fields.get(b"why", b"").decode(errors="replace"),
        }
        after = f"({entry}"
