"""A lane's waiting requests, by tenant, and whose turn it is."""

import math
from collections import OrderedDict
from collections.abc import Iterator

from encoderq_worker.engine.request import RequestState

Requests = OrderedDict[RequestState, None]

_SPARE_SCORES = 64


class FairQueue:
    """Start-time fair queuing: the tenant with the least work done for its weight goes first.

    One that had nothing waiting has saved nothing up, but wins a tie.
    """

    def __init__(self) -> None:
        self._requests: dict[str, Requests] = {}
        # By tenant: its tokens over its weight. One that leaves while it is ahead keeps its score.
        self._scores: dict[str, float] = {}
        self._weights: dict[str, float] = {}
        self._lowest = 0.0

    def __bool__(self) -> bool:
        return bool(self._requests)

    def add(self, state: RequestState) -> None:
        if (tenant := state.tenant) not in self._requests:
            self._requests[tenant] = Requests()
            self._scores[tenant] = max(self._scores.get(tenant, 0), self._lowest)
        self._requests[tenant][state] = None
        self._weights[tenant] = state.request.share.weight

    def remove(self, state: RequestState) -> bool:
        """Give whether it was here."""
        if state not in (requests := self._requests.get(state.tenant, Requests())):
            return False
        del requests[state]
        if not requests:
            del self._requests[state.tenant]
            self._forget()
        return True

    def in_turn(self) -> Iterator[Requests]:
        """Each tenant's requests. The caller may reorder them, and charges for what it takes.

        It ends before a tenant that is ahead of one which has been given and still has requests.
        Else short texts, which fill any gap in a batch, would get more than their share.
        """
        scores, least_waiting = self._scores, math.inf
        tenants = sorted(reversed(self._requests), key=scores.__getitem__)  # noqa: C414 (ties)
        self._lowest = scores[tenants[0]] if tenants else 0.0
        for tenant in tenants:
            if scores[tenant] > least_waiting:
                return
            yield self._requests[tenant]
            if tenant in self._requests:
                least_waiting = min(least_waiting, scores[tenant])

    def charge(self, tenant: str, tokens: int) -> None:
        if tenant in self._scores:
            self._scores[tenant] += tokens / self._weights[tenant]

    def _forget(self) -> None:
        if not self._requests:
            self._scores, self._weights, self._lowest = {}, {}, 0.0
        elif len(self._scores) > 2 * len(self._requests) + _SPARE_SCORES:
            for tenant in self._scores.keys() - self._requests.keys():
                if self._scores[tenant] <= self._lowest:
                    del self._scores[tenant], self._weights[tenant]
