"""Which workers are alive, by their heartbeats."""

from typing import Any

import msgpack

from encoderq import keys
from encoderq.connection import lua

#: A heartbeat has the time that requests spent in each: in Redis, being read and tokenised, waiting
#: for a batch, in batches, and being answered.
STAGES = ("queue", "prepare", "wait", "compute", "commit")
_READ = ("EVAL", lua("encoderq", "timed_hash"), 1)
ASK_FOR_HEARTBEATS, ASK_FOR_MODELS = (*_READ, keys.WORKERS), (*_READ, keys.MODELS)


def live_workers(redis: Any) -> dict[str, dict[str, Any]]:
    """Each live worker's last heartbeat, by the worker's name."""
    return read_heartbeats(redis.execute_command(*ASK_FOR_HEARTBEATS))


def read_heartbeats(answer: list[Any]) -> dict[str, dict[str, Any]]:
    """`live_workers`, from Redis's answer to `ASK_FOR_HEARTBEATS`."""
    now_ms, flat = answer
    beats = zip(flat[::2], map(msgpack.unpackb, flat[1::2]), strict=True)
    return {
        # Lua writes an empty map as a list.
        name.decode(): beat | {key: {} for key in ("models", "reports") if not beat.get(key)}
        for name, beat in beats
        if beat["expires_ms"] > now_ms
    }


def served_models(workers: dict[str, dict[str, Any]]) -> list[str]:
    return sorted({model for beat in workers.values() for model in beat["models"]})
