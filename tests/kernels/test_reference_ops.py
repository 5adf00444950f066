import math

import numpy as np
import pytest

from encoderq_kernels import reference

OFFSETS = np.int32([0, 3, 4])
HIDDEN = np.array([[1.0, 0], [2, 6], [6, 3], [3, 4]])


@pytest.mark.parametrize(
    ("mode", "first"),
    [
        ("mean", [3, 3]),
        ("cls", [1, 0]),
        ("max", [6, 6]),
        ("mean_sqrt_len_tokens", [9 / 3**0.5] * 2),
        ("weightedmean", [23 / 6, 21 / 6]),
        ("lasttoken", [6, 3]),
    ],
)
def test_pooling_and_normalising_by_text(mode, first):
    pooled = reference.pool(OFFSETS, np.int32([0, 1]), HIDDEN, mode)
    np.testing.assert_allclose(pooled, [first, [0.6, 0.8]])


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ({}, [[3, 3]] * 3),
        ({"causal": True}, [[1, 0], [1.5, 3], [3, 3]]),
        ({"causal": True, "window": 1}, [[1, 0], [1.5, 3], [4, 4.5]]),
        ({"attended": np.int32([2, 0])}, [[1.5, 3]] * 3),
    ],
)
def test_attention_with_equal_scores_averages_the_values_that_it_sees(options, first):
    qkv = np.hstack([np.zeros((4, 6)), HIDDEN])
    out = reference.attention(OFFSETS, qkv, reference.Heads(2, 1, 2), **options)
    np.testing.assert_allclose(out, np.tile([*first, [3, 4]], 2))


def test_gelu_is_the_exact_form():
    values = np.linspace(-8, 8, 161)
    exact = [x * (1 + math.erf(x / math.sqrt(2))) / 2 for x in values]
    np.testing.assert_allclose(reference.gelu(values), exact, atol=3e-7)
