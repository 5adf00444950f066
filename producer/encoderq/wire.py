"""Messages as bytes: msgpack, with each array as a tensor map."""

from collections.abc import Iterable, Set
from functools import cache
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray


def tensor(array: NDArray[Any]) -> dict[str, Any]:
    """For msgpack to write. Its data is a view of the array."""
    name, little = _on_the_wire(array.dtype)
    return {"dtype": name, "shape": array.shape, "data": np.ascontiguousarray(array, little).data}


# `dtype.name` is computed in Python on each use, and costs more than the rest of a small reply.
@cache
def _on_the_wire(dtype: np.dtype[Any]) -> tuple[str, np.dtype[Any]]:
    return dtype.name, dtype.newbyteorder("<")


def array(tensor_map: dict[str, Any]) -> NDArray[Any]:
    """A copy that the caller may write to."""
    dtype = np.dtype(tensor_map["dtype"]).newbyteorder("<")
    return np.frombuffer(bytearray(tensor_map["data"]), dtype).reshape(tensor_map["shape"])


def pack_request(fields: dict[str, Any]) -> bytes:
    # A lone surrogate is let through, so that the worker's error can say which text holds it.
    return bytes(msgpack.packb(fields, default=_plain, unicode_errors="surrogatepass"))


def _plain(value: Any) -> Any:
    """NumPy's and pandas' containers and numbers as Python's, and any other iterable as a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, Set):
        return list(value)
    raise TypeError(f"a request cannot hold a {type(value).__name__}")
