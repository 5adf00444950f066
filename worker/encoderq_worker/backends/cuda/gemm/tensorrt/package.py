"""Chooses between NVIDIA's two TensorRT packages."""

import os
from importlib import import_module
from types import ModuleType

import structlog
from packaging.version import Version

from encoderq_worker.backends.cuda.gemm.base import GemmError

VARIABLE = "ENCODERQ_TENSORRT"
# In order of preference, each with its oldest usable version. TensorRT 10.13 came with CUDA 13.
_OLDEST = {"tensorrt": Version("10.13"), "tensorrt_rtx": Version("1.6")}


def import_tensorrt() -> ModuleType:
    """The package that the environment names, or else the first usable one."""
    wanted = os.environ.get(VARIABLE)
    if wanted and wanted not in _OLDEST:
        raise GemmError(f"{VARIABLE} is {wanted!r}, and must be {' or '.join(_OLDEST)}")
    faults = []
    for name in [wanted] if wanted else _OLDEST:
        try:
            module = import_module(name)
        except (ImportError, OSError) as error:
            faults.append(f"{name} cannot be imported ({error})")
            continue
        if Version(module.__version__) >= _OLDEST[name]:
            return module
        faults.append(f"{name} {module.__version__} is older than {_OLDEST[name]}")
        structlog.get_logger().warning("a TensorRT package is not used", why=faults[-1])
    raise GemmError("; ".join(faults))
