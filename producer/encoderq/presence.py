"""Which workers are alive, by their heartbeats."""

from typing import Any

import msgpack

from encoderq import keys

#: A heartbeat has the time that requests spent in each: in Redis, being read and tokenised, waiting
#: for a batch, in batches, and being answered.
STAGES = ("queue", "prepare", "wait", "compute", "commit")


def live_workers(redis: Any) -> dict[str, dict[str, Any]]:
    """Each live worker's last heartbeat, by the worker's name."""
    (seconds, micros), beats = redis.pipeline(False).time().hgetall(keys.WORKERS).execute()
    now_ms = seconds * 1000 + micros / 1000
    workers = {name.decode(): msgpack.unpackb(beat) for name, beat in beats.items()}
    return {name: beat for name, beat in workers.items() if beat["expires_ms"] > now_ms}


def served_models(redis: Any) -> list[str]:
    return sorted({model for beat in live_workers(redis).values() for model in beat["models"]})
