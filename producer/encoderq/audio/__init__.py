"""Turns audio files into windows of samples. Only `decode` needs PyAV."""

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16_000
FULL_SCALE = 32768
#: The stretch over which a level is measured, in samples: 0.2 s.
MOMENT = 3200

#: Full scale is 1, which a file of floats may pass.
Wave = NDArray[np.float32]
Samples = NDArray[np.int16]


def rounded(wave: Wave) -> Wave:
    """Round samples to what 16 bits hold."""
    return np.asarray(np.rint(wave * FULL_SCALE) / FULL_SCALE, np.float32)
