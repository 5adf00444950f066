"""From logits to scores."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq_kernels import reference


def scores_of(logits: NDArray[Any], activation: reference.Activation | None) -> NDArray[Any]:
    """With no activation, a softmax over each row. In FP64, so that high scores stay apart."""
    logits = logits.astype(np.float64)
    if activation:
        return reference.activate(logits, activation)
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def best_first(logits: NDArray[Any], top_k: int | None) -> NDArray[np.intp]:
    """Along the last axis. By logit, because a sigmoid rounds high ones to the same score."""
    return np.argsort(-logits, axis=-1, kind="stable")[..., :top_k]
