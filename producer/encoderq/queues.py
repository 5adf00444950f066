"""Which models have queues, and how deep they are."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from encoderq import keys
from encoderq.connection import lua
from encoderq.keys import LANES, Lane

_DEPTH = lua("encoderq", "depth")
_QUEUE = re.compile(
    rb"encoderq:(?:requests|envelopes):([\w.-]{1,128}):.*|encoderq\.([\w.-]{1,128})(?:\x06\x16\d)?"
)
_KEYS_A_SCAN = 5000


class Depth(NamedTuple):
    waiting: int
    held: int
    delayed: int
    #: Of the oldest waiting request whose age is known.
    age_s: float


def lane_keys(models: Iterable[str]) -> list[str]:
    """The keys of each lane of each model: its two streams, and then its two lists."""
    return [
        key
        for model in models
        for lane in LANES
        for key in (*keys.streams(model, lane), *keys.celery_lists(model, lane))
    ]


def depths(redis: Any, models: list[str]) -> dict[tuple[str, Lane], Depth]:
    rows = redis.register_script(_DEPTH)(lane_keys(models), [keys.GROUP])
    lanes = [(model, lane) for model in models for lane in LANES]
    return {
        lane: Depth(waiting, held, delayed, age_ms / 1000)
        for lane, (waiting, held, delayed, age_ms) in zip(lanes, rows, strict=True)
    }


def queued_models(redis: Any) -> set[str]:
    """The names that have queues, served or not. It looks at every key of the database."""
    matches = map(_QUEUE.fullmatch, redis.scan_iter("encoderq[.:]*", _KEYS_A_SCAN))
    return {(match[1] or match[2]).decode() for match in matches if match}
