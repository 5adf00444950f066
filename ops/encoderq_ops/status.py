"""What Redis knows of the queues and the workers, as data and as tables."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgpack
from redis import ResponseError

from encoderq import keys, queues
from encoderq.presence import live_workers

Status = dict[str, Any]

_MOST_TENANTS = 20


def read(redis: Any) -> Status:
    workers = live_workers(redis)
    known = {name.decode(): msgpack.unpackb(d) for name, d in redis.hgetall(keys.MODELS).items()}
    found = queues.search(redis)
    names = sorted(known.keys() | {queue.model for queue in found})
    by_queue = queues.depths_of(redis, sorted({*found, *queues.active(redis, names)}))
    depths = queues.summed(by_queue, "model", "lane")
    tenants: dict[str, dict[str, Any]] = {name: {} for name in names}
    for (name, tenant, lane), depth in queues.summed(by_queue, "model", "tenant", "lane").items():
        if any(depth):
            tenants[name].setdefault(tenant, {})[lane] = depth._asdict()
    return {
        "models": {
            name: {
                **known.get(name, {}),
                "workers": sorted(w for w, beat in workers.items() if name in beat["models"]),
                "paused": any(b["reports"].get(name, {}).get("paused") for b in workers.values()),
                "queues": {lane: depths[name, lane]._asdict() for lane in keys.LANES},
                "tenants": tenants[name],
            }
            for name in names
        },
        "workers": {
            worker: {
                "expires_ms": beat["expires_ms"],
                "models": {name: beat["reports"][name] for name in beat["models"]},
            }
            for worker, beat in sorted(workers.items())
        },
        "dead": redis.xlen(keys.DEAD),
        "redis": _memory(redis),
    }


def _memory(redis: Any) -> dict[str, int]:
    """Empty if our ACL user may not ask."""
    with suppress(ResponseError):
        memory = redis.info("memory")
        used = memory["used_memory"] - memory.get("mem_not_counted_for_evict", 0)
        return {"used_bytes": used, "maxmemory": memory.get("maxmemory", 0)}
    return {}


def render(now: Status, earlier: Status | None = None) -> str:
    """Lay a status out as tables. With an `earlier` one, it also shows rates."""
    lanes = [
        [name, lane, len(model["workers"]), q["waiting"], q["held"], q["delayed"], _age(q["age_s"])]
        for name, model in now["models"].items()
        for lane, q in model["queues"].items()
    ]
    workers = [
        [
            worker,
            name,
            report["device"],
            f"{report['memory_bytes'] / 1e9:.1f} GB",
            *(report["outcomes"][status] for status in ("ok", "cancelled", "timed_out", "error")),
            f"{report['tokens'] / report['batches']:,.0f}" if report["batches"] else "-",
            *([_rate(worker, name, now, earlier)] if earlier else []),
        ]
        for worker, beat in now["workers"].items()
        for name, report in beat["models"].items()
    ]
    heads = ["worker", "model", "device", "memory", "ok", "cancelled", "timed out", "errors"]
    heads += ["tokens a batch", *(["texts/s"] if earlier else [])]
    parts = [
        table(["model", "lane", "workers", "waiting", "held", "delayed", "oldest"], lanes)
        or "No model has been served or asked for.",
        *_tenants(now),
        *([table(heads, workers)] if workers else []),
    ]
    if not now["workers"]:
        parts.append("No worker is alive. Start one with: encoderq worker --model ID")
    if empty := [worker for worker, beat in now["workers"].items() if not beat["models"]]:
        names = ", ".join(map(printable, empty))
        parts.append(f"No model is served by {names}. Add one with: encoderq models add ID")
    if (memory := now["redis"]) and 0 < memory["maxmemory"] < memory["used_bytes"]:
        parts.append(
            f"Redis is full, and refuses new requests: it uses {memory['used_bytes']:,} bytes, and "
            f"its maxmemory is {memory['maxmemory']:,}."
        )
    if paused := sorted(name for name, model in now["models"].items() if model["paused"]):
        parts.append(
            f"Bulk work for {', '.join(paused)} is paused, because Redis is over its memory limit. "
            "It goes on as replies are read or expire."
        )
    if now["dead"]:
        parts.append(
            f"{now['dead']} entries are in the dead-letter stream. See: encoderq dead list"
        )
    return "\n\n".join(parts)


def _tenants(now: Status) -> list[str]:
    """The longest queues by tenant, unless only the default tenant has any."""
    rows: list[list[Any]] = [
        [name, lane, tenant, q["waiting"], q["held"], _age(q["age_s"])]
        for name, model in now["models"].items()
        for tenant, lanes in model["tenants"].items()
        for lane, q in lanes.items()
    ]
    if all(row[2] == keys.DEFAULT_TENANT for row in rows):
        return []
    rows.sort(key=lambda row: -row[3])
    shown = table(["model", "lane", "tenant", "waiting", "held", "oldest"], rows[:_MOST_TENANTS])
    more = len(rows) - _MOST_TENANTS
    return [f"{shown}\nand {more:,} more. See: encoderq tenants list" if more > 0 else shown]


def table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Empty if there are no rows."""
    cells = [
        [head.upper() for head in heads],
        *([printable(value) for value in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join(lines) if rows else ""


def printable(value: object) -> str:
    text = f"{value:,}" if isinstance(value, int) else str(value)
    return text if text.isprintable() else ascii(text)


def _age(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds else "-"


def _rate(worker: str, model: str, now: Status, earlier: Status) -> str:
    after, before = now["workers"][worker], earlier["workers"].get(worker)
    if not before or model not in before["models"] or after["expires_ms"] <= before["expires_ms"]:
        return "-"
    texts = after["models"][model]["texts"] - before["models"][model]["texts"]
    return f"{max(texts, 0) * 1000 / (after['expires_ms'] - before['expires_ms']):,.0f}"
