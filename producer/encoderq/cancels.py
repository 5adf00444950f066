"""Stores cancels in Redis, where workers find them whenever they next run."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from encoderq import keys
from encoderq.connection import lua

_SCRIPT = lua("encoderq", "cancel")


def store(redis: Any, field: str, values: Iterable[str | bytes]) -> None:
    redis.register_script(_SCRIPT)([keys.CANCELS], [field, *values])


def cancel_job(redis: Any, job: str) -> None:
    if not job:
        raise ValueError("a job's name cannot be empty")
    store(redis, "job", [job])
    # The cancel covers all of its own millisecond. Once that is over, the name can be used again.
    time.sleep(0.002)


def store_and_describe(redis: Any, ids: Sequence[str], job: str | None) -> Iterator[str]:
    """For the commands that cancel."""
    if ids:
        store(redis, "id", ids)
        yield f"Stored a cancel for {len(ids)} request(s)."
    if job:
        cancel_job(redis, job)
        yield f"Stored a cancel for the job {job!r}."
