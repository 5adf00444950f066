"""Messages as bytes: msgpack, with each array as a tensor map."""

from collections.abc import Iterable, Mapping, Set
from functools import cache
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

_ITEM_FIELDS = ("texts", "input_ids")


def tensor(array: NDArray[Any]) -> dict[str, Any]:
    """An array as a map that msgpack can write. Its data is a view of the array."""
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
    for name in _ITEM_FIELDS:
        if (items := fields.get(name)) is not None and not isinstance(items, list | str | bytes):
            refuse_table(items, name)
            fields[name] = _plain(items) if isinstance(items, Iterable) else items
    try:
        return _pack(fields)
    except TypeError:
        for name in _ITEM_FIELDS:
            _name_the_item(fields.get(name), name)
        raise


def refuse_table(items: object, name: str) -> None:
    """Iterating over a table gives its columns' names, and those would be embedded."""
    kind = type(items)
    if isinstance(items, Mapping) or hasattr(kind, "columns") or hasattr(kind, "column_names"):
        raise TypeError(
            f'{name} is a table ({kind.__name__}); pass one column of it, such as table["text"]'
        )


def _pack(value: Any) -> bytes:
    # A lone surrogate is let through, so that the worker's error can say which text holds it.
    return bytes(msgpack.packb(value, default=_plain, unicode_errors="surrogatepass"))


def _name_the_item(items: object, name: str) -> None:
    for index, item in enumerate(items if isinstance(items, list) else []):
        try:
            _pack(item)
        except TypeError as error:
            raise TypeError(f"{name}[{index}]: {error}") from None


def _plain(value: Any) -> Any:
    """NumPy's, pandas' and pyarrow's values as Python's, and any other iterable as a list."""
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    # Like None, these get an error from the worker that names the item.
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    refuse_table(value, "a value")
    for method in ("tolist", "to_pylist", "as_py"):
        if hasattr(type(value), method):
            return getattr(value, method)()
    if isinstance(value, Iterable) and not isinstance(value, Set):
        return list(value)
    raise TypeError(f"a request cannot hold a {type(value).__name__}")
