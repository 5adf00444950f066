import ml_dtypes
import numpy as np


def restore(stored, scale):
    """The inverse of `reference.quantise`."""
    return stored.view(ml_dtypes.float8_e4m3fn).astype(np.float32) / np.float32(scale)
