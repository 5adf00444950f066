"""The limits on claiming: how much a front end may hold, and of whose work."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from encoderq.keys import DEFAULT_TENANT
from encoderq_worker.broker.streams import PrefetchBudget
from encoderq_worker.frontend.request import Request

_BATCHES = 16
# For each token.
_TEXT_BYTES, _AUDIO_BYTES = 6, 640
# A huge request counts as this share of the budget, so that small ones still come in beside it.
_ENTRY_SHARE = 8
# What claim.lua takes a token for, before the request has been read.
_BYTES_A_TOKEN = 4
# A request that gives the engine nothing is not free either.
_BYTES_A_TOKEN_IF_NONE = 16
# The reserve ends when a lane holds this many times its entries, or this much memory.
_MOST_WITH_RESERVE, _MOST_BYTES = 4, 256 << 20
# As in tenants.lua.
_CELERY = ":celery"


class PrefetchLimiter:
    """Bounds what one lane holds: enough to keep the device busy. The rest stays in Redis.

    Beyond that is a reserve for tenants that hold less than an equal part. So the engine, which
    shares itself by weight, has work of each to choose from, however long another's requests take.
    Celery's lists count as a tenant of their own here, since any tenant's tasks may be in them.
    """

    def __init__(self, max_texts: int, max_tokens: int, is_audio: bool, frontends: int) -> None:
        """Take a batch's limits, and the number of front ends that share the lane's budget."""
        whole_bytes = _BATCHES * max_tokens * (_AUDIO_BYTES if is_audio else _TEXT_BYTES)
        self._most_at_once = math.ceil(max_texts / frontends)
        self._entries = self._all_entries = 4 * self._most_at_once
        self._bytes = self._all_bytes = math.ceil(whole_bytes / frontends)
        self._most_per_entry = whole_bytes // _ENTRY_SHARE
        self._free_memory = _MOST_BYTES // frontends
        # By tenant: the entries and bytes that it holds, and the correction for the next claim.
        self._held: dict[str, tuple[int, int]] = {}
        self._corrections: defaultdict[str, float] = defaultdict(float)
        self._has_tenant_run_dry = False
        self._changed = threading.Condition()

    def wait(self, timeout_s: float) -> PrefetchBudget | None:
        """Wait for free budget. Failing that, give only the reserve, or None if that is used up."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_room or self._has_tenant_run_dry, timeout_s)
            self._has_tenant_run_dry = False
            entries, size = (min(self._entries, self._most_at_once), self._bytes)
            if not self._has_room:
                entries = size = 0
            reserve = self._reserve()
            if not (entries or reserve[0]):
                return None
            corrections, self._corrections = self._corrections, defaultdict(float)
            return PrefetchBudget(entries, size, self._most_per_entry, *reserve, corrections)

    def take(self, requests: Sequence[Request]) -> None:
        with self._changed:
            for tenant, its in _by_tenant(requests).items():
                self._hold(tenant, its, 1)

    def give_back(self, requests: Sequence[Request]) -> None:
        with self._changed:
            for tenant, its in _by_tenant(requests).items():
                self._hold(tenant, its, -1)
                estimate = sum([each.size for each in its]) / _BYTES_A_TOKEN
                self._corrections[tenant] += _tokens(its) - estimate
            self._changed.notify()

    @property
    def _has_room(self) -> bool:
        return self._entries > 0 < self._bytes

    def _reserve(self) -> tuple[int, int, dict[str, bool]]:
        """Its entries and bytes for one claim, and the tenants that get none of it."""
        is_idle = 2 * self._entries > self._all_entries and 2 * self._bytes > self._all_bytes
        # One part is for a tenant that is yet to come.
        parts = len(self._held) + 1
        part_entries, part_bytes = self._all_entries / parts, self._all_bytes / parts
        entries_left = (_MOST_WITH_RESERVE - 1) * self._all_entries + self._entries
        entries = min(math.ceil(part_entries), self._most_at_once, entries_left)
        if is_idle or entries <= 0 or self._free_memory <= 0:
            return 0, 0, {}
        well_supplied = {
            tenant: True
            for tenant, (its_entries, its_bytes) in self._held.items()
            if its_entries >= part_entries or its_bytes >= part_bytes
        }
        return entries, math.ceil(part_bytes), well_supplied

    def _hold(self, tenant: str, requests: list[Request], sign: int) -> None:
        most, sizes = self._most_per_entry, [each.size for each in requests]
        counted = sizes if max(sizes) <= most else [min(size, most) for size in sizes]
        entries, size = sign * len(requests), sign * sum(counted)
        self._free_memory -= sign * sum(sizes)
        self._entries, self._bytes = self._entries - entries, self._bytes - size
        had_entries, had_bytes = self._held.pop(tenant, (0, 0))
        if had_entries + entries:
            self._held[tenant] = had_entries + entries, had_bytes + size
        else:
            self._has_tenant_run_dry = True


def _by_tenant(requests: Sequence[Request]) -> dict[str, list[Request]]:
    groups = defaultdict(list)
    for request in requests:
        tenant = request.share.tenant
        groups[_CELERY if request.is_celery and tenant == DEFAULT_TENANT else tenant].append(
            request
        )
    return groups


def _tokens(requests: list[Request]) -> float:
    return sum(
        [
            sum(each.output.lengths) or each.size / _BYTES_A_TOKEN_IF_NONE
            for each in requests
            if not each.is_delayed
        ]
    )


class ClaimPause:
    """Pauses a front end's consumers, so that a suspected poison message can run alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._claiming = 0
        self._is_on = False

    @property
    def has_taken_effect(self) -> bool:
        with self._changed:
            return self._is_on and not self._claiming

    def switch(self, is_on: bool) -> None:
        with self._changed:
            self._is_on = is_on
            self._changed.notify_all()

    @contextmanager
    def claiming(self) -> Iterator[None]:
        with self._changed:
            while self._is_on:
                self._changed.wait()
            self._claiming += 1
        try:
            yield
        finally:
            with self._changed:
                self._claiming -= 1
