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


def test_attention_with_equal_scores_averages_the_values_of_its_own_text():
    qkv = np.hstack([np.zeros((4, 4)), HIDDEN])
    np.testing.assert_allclose(reference.attention(OFFSETS, qkv, 1), [[3, 3]] * 3 + [[3, 4]])


def test_gelu_is_the_exact_form():
    np.testing.assert_allclose(reference.gelu(np.array([-1.0, 0, 2])), [-0.15865525, 0, 1.95449974])
