"""Arrays to and from the GPU, where uint16 stands for BF16 and uint8 for FP8."""

import numpy as np
from ml_dtypes import bfloat16

from encoderq_kernels import reference

#: The relative error of one rounding, with room to spare.
ROUNDING = {np.float16: 1e-3, bfloat16: 8e-3, np.float32: 1e-5}


def up(cupy, array):
    return cupy.asarray(array.view(np.uint16) if array.dtype == bfloat16 else array)


def down(array):
    values = array.get()
    return (values.view(bfloat16) if values.dtype == np.uint16 else values).astype(np.float64)


def poisoned(cupy, *shape, dtype=np.float16):
    return up(cupy, np.full(shape, np.nan, dtype))


def poisoned_fp8(cupy, *shape):
    return cupy.asarray(reference.quantise(np.full(shape, np.nan), 1))
