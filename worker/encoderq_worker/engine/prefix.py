"""Finds the prefix that all texts of a request share, which a causal model computes once."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from encoderq_worker.engine.request import WANTS_HEAD, WANTS_HIDDEN, EngineRequest

# A shorter one saves too little to pay for packing text by text.
_LEAST_TOKENS = 4


def shared_prefix(request: EngineRequest) -> int:
    """Its length in tokens, or 0. Each text keeps the token that is pooled, and all after it."""
    ids, lengths = request.ids, request.lengths
    if len(lengths) < 2 or request.wants & (WANTS_HIDDEN | WANTS_HEAD):
        return 0
    length = min([min(lengths) - 1, *request.splits])
    starts = np.cumsum([0, *lengths[:-1]])
    # The last text alone goes first, so that texts with little in common cost little.
    for rows in (starts[-1:], starts):
        if length >= _LEAST_TOKENS:
            is_shared = (sliding_window_view(ids, length)[rows] == ids[:length]).all(axis=0)
            length = int(np.append(is_shared, False).argmin())
    return length if length >= _LEAST_TOKENS else 0
