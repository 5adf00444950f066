"""Stores cancels in Redis, where workers find them whenever they next run."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from encoderq import keys
from encoderq.connection import lua
from encoderq.retries import retry_outages

_SCRIPT = lua("encoderq", "cancel")
#: A job's cancel covers all of its own millisecond. After this, the name can be used again.
JOB_COVERS_S = 0.002


def command(field: str, values: Iterable[str | bytes]) -> tuple[Any, ...]:
    values = list(values)
    if field == "job" and not all(values):
        raise ValueError("a job's name cannot be empty")
    return ("EVAL", _SCRIPT, 1, keys.CANCELS, field, *values)


def store(redis: Any, field: str, values: Iterable[str | bytes]) -> None:
    redis.execute_command(*command(field, values))


def store_and_describe(
    redis: Any, ids: Sequence[str], job: str | None, patience_s: float
) -> Iterator[str]:
    """Store cancels for a command, and give the lines that it prints."""
    if ids:
        retry_outages(lambda: store(redis, "id", ids), patience_s)
        yield f"Stored a cancel for {len(ids)} request(s)."
    if job:
        retry_outages(lambda: store(redis, "job", [job]), patience_s)
        time.sleep(JOB_COVERS_S)
        yield f"Stored a cancel for the job {job!r}."
