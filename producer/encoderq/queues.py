"""Which queues there are, and how deep they are. A queue is one tenant's, in one model's lane."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from encoderq import keys
from encoderq.connection import lua
from encoderq.keys import LANES, Lane

_DEPTH = lua("encoderq", "depth")
_NAME = r"([\w.-]{1,128})"
_ANY_KEY = re.compile(
    rf"encoderq:(?:requests|envelopes):{_NAME}:.*|encoderq\.{_NAME}(?:\x06\x16\d)?".encode()
)
_TENANTS_KEY = re.compile(rf"encoderq:requests:{_NAME}:(live|bulk):{_NAME}".encode())
_KEYS_A_SCAN = 5000


class Queue(NamedTuple):
    model: str
    lane: Lane
    #: As `keys.suffix_of` gives it.
    suffix: str = ""

    @property
    def tenant(self) -> str:
        return self.suffix or keys.DEFAULT_TENANT

    @property
    def streams(self) -> list[str]:
        plain = keys.streams(self.model, self.lane)
        return [f"{plain[0]}:{self.suffix}"] if self.suffix else plain

    @property
    def lists(self) -> list[str]:
        """Celery's. A task counts as the default tenant's until a worker has read it."""
        return [] if self.suffix else keys.celery_lists(self.model, self.lane)


class Depth(NamedTuple):
    waiting: int
    held: int
    delayed: int
    #: Of the oldest waiting request whose age is known.
    age_s: float

    @property
    def total(self) -> int:
        return self.waiting + self.held + self.delayed


def keys_of(queues: Iterable[Queue]) -> list[str]:
    """As the scripts take them that include each_queue.lua."""
    return [key for queue in queues for key in (*queue.streams, *queue.lists)]


def active(redis: Any, models: Sequence[str]) -> list[Queue]:
    """These models' queues, without those of tenants that have no requests."""
    reads = redis.pipeline(transaction=False)
    lanes = [(model, lane) for model in models for lane in LANES]
    for model, lane in lanes:
        # In the order in which a name moves, so that none is missed.
        reads.smembers(keys.tenants(model)).zrange(keys.active_tenants(model, lane), 0, -1)
    sets = [x if isinstance(x, list | set) else () for x in reads.execute(raise_on_error=False)]
    return [
        Queue(model, lane, name.decode())
        for (model, lane), announced, known in zip(lanes, sets[::2], sets[1::2], strict=True)
        for name in sorted({b"", *announced, *known})
        if not name or re.fullmatch(_NAME.encode(), name)
    ]


def search(redis: Any) -> list[Queue]:
    """All queues, served or not. It looks at every key of the database."""
    found = set[Queue]()
    for key in redis.scan_iter("encoderq[.:]*", _KEYS_A_SCAN):
        if match := _ANY_KEY.fullmatch(key):
            found.update(Queue((match[1] or match[2]).decode(), lane) for lane in LANES)
        if match := _TENANTS_KEY.fullmatch(key):
            lane: Lane = "live" if match[2] == b"live" else "bulk"
            found.add(Queue(match[1].decode(), lane, match[3].decode()))
    return sorted(found)


def depths_of(redis: Any, queues: Sequence[Queue]) -> dict[Queue, Depth]:
    rows = redis.register_script(_DEPTH)(keys_of(queues), [keys.GROUP])
    return {
        queue: Depth(waiting, held, delayed, age_ms / 1000)
        for queue, (waiting, held, delayed, age_ms) in zip(queues, rows, strict=True)
    }


def depths(redis: Any, models: Sequence[str]) -> dict[tuple[str, ...], Depth]:
    """By model and lane, for all tenants together."""
    return summed(depths_of(redis, active(redis, models)), "model", "lane")


def summed(by_queue: Mapping[Queue, Depth], *fields: str) -> dict[tuple[str, ...], Depth]:
    """Add up the queues that agree in these of `model`, `lane` and `tenant`."""
    groups = defaultdict(list)
    for queue, depth in by_queue.items():
        groups[tuple(getattr(queue, field) for field in fields)].append(depth)
    totals = {}
    for name, group in groups.items():
        waiting, held, delayed, ages_s = zip(*group, strict=True)
        totals[name] = Depth(sum(waiting), sum(held), sum(delayed), max(ages_s))
    return totals
