"""Reads a checkpoint's tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (importing it teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from encoderq_worker.core.errors import ModelError
from encoderq_worker.models.files import weight_files

Weight = NDArray[np.float32]


class Weights:
    """A checkpoint's tensors in FP32, by their names within the encoder. None is kept."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        for path in weight_files(folder):
            with _opened(path) as file:
                names = file.keys()
            self._places |= {_current_name(name, prefix): (path, name) for name in names}

    @property
    def roots(self) -> set[str]:
        """The first part of each tensor's name."""
        return {name.partition(".")[0] for name in self._places}

    def has(self, name: str) -> bool:
        return name in self._places

    def get(self, name: str, *shape: int) -> Weight:
        if name not in self._places:
            raise ModelError(f"the weights in {self._folder} lack the tensor {name}")
        path, stored_name = self._places[name]
        with _opened(path) as file:
            tensor: NDArray[Any] = file.get_tensor(stored_name)
        if tensor.shape != shape:
            raise ModelError(f"{name} has shape {tensor.shape}, but config.json implies {shape}")
        if tensor.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
            raise ModelError(f"{name} holds {tensor.dtype}; quantised weights are not supported")
        return tensor.astype(np.float32, copy=False)

    def affine(self, name: str, *shape: int, bias: bool = True) -> tuple[Weight, Weight]:
        """A linear layer's or a norm's weight and bias."""
        return self.get(f"{name}.weight", *shape), self.bias(name, shape[0], bias)

    def bias(self, name: str, size: int, exists: bool) -> Weight:
        return self.get(f"{name}.bias", size) if exists else np.zeros(size, np.float32)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path}: {error}; download it again") from error


def _current_name(name: str, prefix: str) -> str:
    """A tensor's name without the encoder's prefix, and in today's spelling."""
    return name.removeprefix(prefix).replace(".gamma", ".weight").replace(".beta", ".bias")
