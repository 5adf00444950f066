"""A checkpoint's tensors. Matrices stay in their files until a back end places them."""

import json
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray
from safetensors import SafetensorError, safe_open

from encoderq_worker.core.errors import ModelError
from encoderq_worker.models.files import weight_files

Weight = NDArray[np.float32]

_STORED_TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
}
# A conversion holds this much at a time.
_CHUNK_BYTES = 1 << 24


class WeightFile:
    """A safetensors file. It stays open, so that a later read is of the same weights or fails."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, framework="numpy"):  # which checks the header
                self._descriptor = os.open(path, os.O_RDONLY)
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {path}: {error}; download it again") from error
        weakref.finalize(self, os.close, self._descriptor)
        self._written_at = os.fstat(self._descriptor).st_mtime_ns
        size = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        self.header: dict[str, Any] = json.loads(os.pread(self._descriptor, size, 8))
        self.header.pop("__metadata__", None)
        self.data_start = 8 + size

    @property
    def open_path(self) -> str:
        """A path to this very file, for a library that opens its own."""
        return f"/proc/self/fd/{self._descriptor}"

    def read_into(self, out: NDArray[Any], offset: int, stride: int = 0) -> None:
        """Fill rows from bytes that are adjacent, or that start `stride` apart for each row."""
        rows = out.view(np.uint8).reshape(len(out) if stride else 1, -1)
        counts = [
            os.preadv(self._descriptor, [x.data], offset + n * stride) for n, x in enumerate(rows)
        ]
        self.check_read(sum(counts), out.nbytes)

    def check_read(self, count: int, wanted: int) -> None:
        if count < wanted or os.fstat(self._descriptor).st_mtime_ns != self._written_at:
            raise ModelError(f"{self.path} has been rewritten while in use; start the worker again")


class Rows(NamedTuple):
    """Adjacent rows of a stored matrix, to be multiplied by `scale`."""

    file: WeightFile
    offset: int
    length: int
    stored: np.dtype[Any]
    scale: float = 1.0
    #: If they are only some of its columns: the bytes from one row to the next.
    stride: int = 0


@dataclass(frozen=True, eq=False)
class TensorRef:
    """A matrix that is still in its files. `np.asarray` reads it, in `dtype`."""

    parts: tuple[Rows, ...]
    width: int
    dtype: np.dtype[Any] = np.dtype(np.float32)  # noqa: RUF009 (it is immutable)
    ndim = 2

    def __len__(self) -> int:
        return sum(part.length for part in self.parts)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def nbytes(self) -> int:
        return len(self) * self.width * self.dtype.itemsize

    def astype(self, dtype: DTypeLike) -> Self:
        return replace(self, dtype=np.dtype(dtype))

    def __mul__(self, scale: float) -> Self:
        return replace(self, parts=tuple(x._replace(scale=x.scale * scale) for x in self.parts))

    @overload
    def __getitem__(self, rows: slice) -> Self: ...
    @overload
    def __getitem__(self, rows: NDArray[Any]) -> NDArray[Any]: ...
    def __getitem__(self, rows: slice | NDArray[Any]) -> Self | NDArray[Any]:
        """A reference to a run of rows; or for an array of numbers, those rows, read now."""
        if not isinstance(rows, slice):
            return np.concatenate(
                [np.asarray(self[number : number + 1]) for number in rows.tolist()]
            )
        start, end, _ = rows.indices(len(self))
        kept = []
        for part in self.parts:
            if (length := min(end, part.length) - (first := max(start, 0))) > 0:
                offset = part.offset + first * self._stride(part)
                kept.append(part._replace(offset=offset, length=length))
            start, end = start - part.length, end - part.length
        return replace(self, parts=tuple(kept))

    def columns(self, first: int, end: int) -> Self:
        parts = [
            x._replace(offset=x.offset + first * x.stored.itemsize, stride=self._stride(x))
            for x in self.parts
        ]
        return replace(self, parts=tuple(parts), width=end - first)

    def pieces(self, most_bytes: int) -> Iterator[Self]:
        """Its rows in order, in runs of one part, and of up to this size as stored and as read."""
        for part in self.parts:
            whole = replace(self, parts=(part,))
            row_bytes = self.width * max(part.stored.itemsize, self.dtype.itemsize)
            step = max(most_bytes // max(row_bytes, 1), 1)
            yield from (whole[first : first + step] for first in range(0, part.length, step))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        out = np.empty(self.shape, dtype or self.dtype)
        self.read_into(out)
        return out

    def read_into(self, out: NDArray[Any]) -> None:
        """Fill a C-ordered array of its size, of any type. Other threads run meanwhile."""
        rows = out.reshape(self.shape)
        for piece in self.pieces(_CHUNK_BYTES):
            ((file, offset, length, stored, scale, stride),) = piece.parts
            chunk, rows = rows[:length], rows[length:]
            raw = chunk if stored == out.dtype else np.empty(chunk.shape, stored)
            file.read_into(raw, offset, stride)
            if scale != 1:
                chunk[:] = raw.astype(np.float32) * np.float32(scale)
            elif raw is not chunk:
                chunk[:] = raw

    def _stride(self, part: Rows) -> int:
        return part.stride or self.width * part.stored.itemsize


Matrix = TensorRef | NDArray[Any]


def stacked(matrices: Iterable[TensorRef]) -> TensorRef:
    """The matrices' rows, one after another."""
    first, *rest = matrices
    return replace(first, parts=sum((each.parts for each in rest), first.parts))


class Weights:
    """A checkpoint's tensors, by their names within the encoder."""

    def __init__(self, folder: Path, rename: Callable[[str], str] = str) -> None:
        self._folder = folder
        self._places = {
            rename(name): (file, entry)
            for file in map(WeightFile, weight_files(folder))
            for name, entry in file.header.items()
        }

    @property
    def roots(self) -> set[str]:
        """The first part of each tensor's name."""
        return {name.partition(".")[0] for name in self._places}

    def has(self, name: str) -> bool:
        return name in self._places

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._places:
            raise ModelError(f"the weights in {self._folder} lack the tensor {name}")
        return tuple(self._places[name][1]["shape"])

    def matrix(self, name: str, *shape: int) -> TensorRef:
        """A reference to a tensor, with all its axes but the first as one."""
        if (found := self.shape(name)) != shape:
            raise ModelError(f"{name} has shape {found}, but config.json implies {shape}")
        file, entry = self._places[name]
        if (kind := entry["dtype"]) not in _STORED_TYPES:
            raise ModelError(f"{name} holds {kind}; quantised weights are not supported")
        offset = file.data_start + entry["data_offsets"][0]
        rows = Rows(file, offset, shape[0], np.dtype(_STORED_TYPES[kind]))
        return TensorRef((rows,), math.prod(shape[1:]))

    def get(self, name: str, *shape: int) -> Weight:
        """Read a tensor now, in FP32."""
        return np.asarray(self.matrix(name, *shape)).reshape(shape)

    def affine(self, name: str, *shape: int, bias: bool = True) -> tuple[Weight, Weight]:
        """Read the weight and the bias of a norm, or of a small linear layer."""
        return self.get(f"{name}.weight", *shape), self.bias(name, shape[0], bias)

    def linear(self, name: str, *shape: int, bias: bool = True) -> tuple[TensorRef, Weight | None]:
        """A reference to a linear layer's weight, and its bias if it has one."""
        weight = self.matrix(f"{name}.weight", *shape)
        return weight, self.get(f"{name}.bias", shape[0]) if bias else None

    def joined(
        self, rows: dict[str, int], width: int, bias: bool = True
    ) -> tuple[TensorRef, Weight | None]:
        """Several linear layers of one input, as one. `rows` has each one's name and size."""
        parts = [self.linear(name, size, width, bias=bias) for name, size in rows.items()]
        biases = [each for _, each in parts if each is not None]
        return stacked(weight for weight, _ in parts), np.concatenate(biases) if bias else None

    def bias(self, name: str, size: int, exists: bool) -> Weight:
        return self.get(f"{name}.bias", size) if exists else np.zeros(size, np.float32)
