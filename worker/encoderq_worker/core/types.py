"""Small types and helpers that several layers share."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.integer[Any]]


class Lookahead(NamedTuple):
    """W, N and G."""

    window: int
    ngram: int
    guesses: int

    @property
    def most_fed(self) -> int:
        return (self.window + self.guesses) * (self.ngram - 1)


def with_text_keys(values: dict[Any, Any]) -> dict[Any, Any]:
    """Some encoders write every string as bin, keys too."""
    if bytes not in map(type, values):
        return values
    return {k.decode(errors="replace") if type(k) is bytes else k: v for k, v in values.items()}
