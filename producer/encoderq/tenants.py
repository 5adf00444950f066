"""Tenants' settings and usage, as Redis keeps them."""

from collections import defaultdict
from typing import Any, NamedTuple

from encoderq import keys

#: A metric names at most this many tenants. The rest are `OTHERS`, which is no valid name.
MOST_LABELS, OTHERS = 100, "(other)"


class Usage(NamedTuple):
    """Of answered requests, whatever their status."""

    requests: int = 0
    #: Of the inputs that reached the engine.
    tokens: int = 0
    #: From when each was sent until it began to run.
    wait_s: float = 0.0

    def plus(self, other: "Usage") -> "Usage":
        return Usage(self[0] + other[0], self[1] + other[1], self[2] + other[2])


class Tenant(NamedTuple):
    weight: float = 1.0
    max_queued: int | None = None
    usage: Usage = Usage()


def read(redis: Any) -> dict[str, Tenant]:
    """The tenants that have a setting, or have had an answer."""
    reads = redis.pipeline(transaction=False)
    for key in (keys.TENANT_WEIGHTS, keys.TENANT_LIMITS, keys.USAGE):
        reads.hgetall(key)
    weights, limits, usage = reads.execute()
    found: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for name, weight in weights.items():
        found[name.decode()]["weight"] = float(weight)
    for name, limit in limits.items():
        found[name.decode()]["max_queued"] = int(limit)
    for name, sums in usage.items():
        requests, tokens, wait_s = sums.split()
        found[name.decode()]["usage"] = Usage(int(requests), int(tokens), float(wait_s))
    return {name: Tenant(**fields) for name, fields in found.items()}


def configure(redis: Any, name: str, weight: float | None, max_queued: int | None) -> None:
    """Change what is not None. A `max_queued` of 0 lifts the limit."""
    writes = redis.pipeline()
    if weight is not None:
        writes.hset(keys.TENANT_WEIGHTS, name, weight)
    if max_queued:
        writes.hset(keys.TENANT_LIMITS, name, max_queued)
    elif max_queued is not None:
        writes.hdel(keys.TENANT_LIMITS, name)
    writes.execute()
