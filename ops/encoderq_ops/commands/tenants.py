"""`encoderq tenants`."""

import json
import math
from typing import Any

import click

from encoderq import keys, queues, tenants
from encoderq.connection import connect
from encoderq.queues import Depth
from encoderq.tenants import Tenant
from encoderq_ops.flags import flag, redis_flag, tenant_name
from encoderq_ops.status import table

_LEAST_WEIGHT, _MOST_WEIGHT = 0.001, 1_000_000


@click.group("tenants")
def command() -> None:
    """Show what tenants use, and set their weights and limits."""


@command.command("list")
@redis_flag
@flag("--json", "as_json", is_flag=True, help="Print JSON Lines.")
def list_tenants(redis: str, as_json: bool) -> None:
    """Show each tenant's settings, its queued requests, and what it has used so far."""
    with connect(redis, may_be_replica=True) as connection:
        known = tenants.read(connection)
        depths = queues.summed(queues.depths_of(connection, queues.search(connection)), "tenant")
    names = sorted({keys.DEFAULT_TENANT, *known, *(name for (name,) in depths)})
    rows = [_row(x, known.get(x, Tenant()), depths.get((x,), Depth(0, 0, 0, 0))) for x in names]
    if as_json:
        click.echo("\n".join(map(json.dumps, rows)))
        return
    heads = ["tenant", "weight", "max queued", "waiting", "held", "requests", "tokens", "mean wait"]
    cells = [
        [
            *(row["tenant"], f"{row['weight']:g}", row["max_queued"] or "-"),
            *(row[name] for name in ("waiting", "held", "requests", "tokens")),
            f"{row['wait_s'] / row['requests']:,.3f} s" if row["requests"] else "-",
        ]
        for row in rows
    ]
    click.echo(table(heads, cells))


@command.command("set")
@click.argument("name", callback=tenant_name)
@redis_flag
@flag(
    "--weight",
    type=click.FloatRange(_LEAST_WEIGHT, _MOST_WEIGHT),
    help="Its share of a busy lane, beside other tenants' weights. At first 1.",
)
@flag(
    "--max-queued",
    type=click.IntRange(0, 1 << 31),
    # That without TENANT is the gateway's own limit.
    envvar="ENCODERQ_TENANT_MAX_QUEUED",
    help="The most requests that it may have in each lane of a model. 0 lifts the limit.",
)
def set_tenant(name: str, redis: str, weight: float | None, max_queued: int | None) -> None:
    """Set a tenant's weight or limit. Running workers and clients follow at once."""
    if weight is None and max_queued is None:
        raise click.UsageError("give --weight, --max-queued or both")
    if weight is not None and math.isnan(weight):
        raise click.BadParameter("it must be a number", param_hint="--weight")
    with connect(redis) as connection:
        tenants.configure(connection, name, weight, max_queued)
        now = tenants.read(connection).get(name, Tenant())
    limit = f"at most {now.max_queued:,} queued request(s)" if now.max_queued else "no limit"
    click.echo(f"{name} has the weight {now.weight:g}, and {limit}.")


def _row(name: str, tenant: Tenant, depth: Depth) -> dict[str, Any]:
    settings = {"tenant": name, "weight": tenant.weight, "max_queued": tenant.max_queued}
    return {**settings, "waiting": depth.waiting, "held": depth.held, **tenant.usage._asdict()}
