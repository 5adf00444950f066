"""FP8 on the host: the NumPy twin of what the kernels store. Arrays of it are kept as bytes."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from encoderq_kernels.twins import Floats

#: The largest finite value of the E4M3 form.
LARGEST = 448.0


def quantise(values: Floats, scale: float) -> NDArray[np.uint8]:
    """`values * scale`, rounded to FP8. What is too large for it becomes NaN."""
    scaled = np.multiply(values, scale, dtype=np.float32)
    scaled[np.abs(scaled) > LARGEST] = np.nan
    return scaled.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def restore(stored: NDArray[np.uint8], scale: float) -> NDArray[np.float32]:
    return np.asarray(stored.view(ml_dtypes.float8_e4m3fn).astype(np.float32) / scale, np.float32)
