"""Statistics of micro-batches, as TensorRT-LLM keeps them for its iterations."""

from collections import deque
from typing import NamedTuple

_REMEMBERED = 32


class Iteration(NamedTuple):
    number: int
    requests: int
    texts: int
    tokens: int
    #: From launch to result, which includes any wait behind the other batch in flight.
    latency_ms: float


class Iterations:
    """Written by the executor's thread, and read by any."""

    def __init__(self) -> None:
        self.count = 0
        self.texts = 0
        self.tokens = 0
        #: With a batch in flight.
        self.busy_s = 0.0
        self.recent: deque[Iteration] = deque(maxlen=_REMEMBERED)
        self.ended_at = 0.0

    def record(
        self, requests: int, texts: int, tokens: int, start: float, end: float, busy_since: float
    ) -> None:
        """`busy_since` is before `start` if this batch has overtaken another."""
        self.count += 1
        self.texts += texts
        self.tokens += tokens
        self.busy_s += end - max(busy_since, self.ended_at)
        self.ended_at = end
        self.recent.append(Iteration(self.count, requests, texts, tokens, (end - start) * 1000))
