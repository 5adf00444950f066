"""Small types and helpers that several layers share."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from encoderq.keys import DEFAULT_TENANT

TokenIds = NDArray[np.integer[Any]]


class Share(NamedTuple):
    """Whose work a request is, and how much of a busy lane that tenant gets beside others."""

    tenant: str
    weight: float


DEFAULT_SHARE = Share(DEFAULT_TENANT, 1.0)


class Lookahead(NamedTuple):
    """The shape of lookahead decoding: the window's width, the n-gram size, and guesses a step."""

    window: int
    ngram: int
    guesses: int

    @property
    def most_fed(self) -> int:
        return (self.window + self.guesses) * (self.ngram - 1)


def with_text_keys(values: dict[Any, Any]) -> dict[Any, Any]:
    """Decode a map's keys, since some msgpack encoders write every string as bin."""
    if bytes not in map(type, values):
        return values
    return {k.decode(errors="replace") if type(k) is bytes else k: v for k, v in values.items()}
