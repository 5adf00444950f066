"""A block of output, column by column, and each kind of column as JSON's values or as Arrow's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from itertools import chain
from operator import attrgetter
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from encoderq_ops.bulk.json_text import json_line
from encoderq_ops.reading.parquet import arrow

_ARROW_TYPES = {str: "string", int: "int64", float: "float64"}


@dataclass(frozen=True, slots=True)
class Vectors:
    """The vectors of the rows that have not failed: one for each, or as many as `lengths` says."""

    vectors: NDArray[Any]
    is_failed: NDArray[np.bool_]
    lengths: Sequence[int] | None = None

    def to_json(self) -> Iterator[Any]:
        each: Any = self.vectors
        if self.lengths is not None:
            each = np.split(each, np.cumsum(self.lengths, dtype=int))
        found = iter(each)
        return (None if is_failed else next(found) for is_failed in self.is_failed)

    def to_arrow(self) -> Any:
        """Lists of no fixed size: pyarrow could not always read fixed ones with nulls."""
        numbers, (count, width) = arrow().array(self.vectors.ravel()), self.vectors.shape
        if self.lengths is None:
            return _lists(numbers, width, self.is_failed)
        return _lists(_lists(numbers, width, np.zeros(count, bool)), self.lengths, self.is_failed)


@dataclass(frozen=True, slots=True)
class Values:
    """Python's values, with None for a row that has none. With no `hint` they decide the type."""

    values: Sequence[Any]
    hint: Any = None

    def to_json(self) -> Sequence[Any]:
        return self.values

    def to_arrow(self) -> Any:
        return _inferred(self.values) if self.hint is None else _typed(self.values, self.hint)


@dataclass(frozen=True, slots=True)
class ArrowValues:
    """A column that is carried over from Parquet."""

    array: Any

    def to_json(self) -> Any:
        # Python's own types do not hold nanoseconds.
        is_fine = getattr(self.array.type, "unit", None) == "ns"
        return (self.array.cast("string") if is_fine else self.array).to_pylist()

    def to_arrow(self) -> Any:
        return self.array


Column = Vectors | Values | ArrowValues
Columns = dict[str, Column]


def as_strings(values: Sequence[Any]) -> Any:
    """An Arrow column for values that have no type in common. All but strings become JSON."""
    texts = (x if x is None or isinstance(x, str) else json_line(x)[:-1].decode() for x in values)
    return arrow().array([x and x.encode(errors="backslashreplace") for x in texts], "string")


def _inferred(values: Sequence[Any]) -> Any:
    pa = arrow()
    if {bool, float} <= set(map(type, values)):  # Arrow would make 1.0 of true
        return as_strings(values)
    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return as_strings(values)
    # Parquet cannot hold an object that has no fields.
    return as_strings(values) if "struct<>" in str(array.type) else array


def _typed(values: Sequence[Any], hint: Any) -> Any:
    pa = arrow()
    if hint in _ARROW_TYPES:
        return pa.array(values, _ARROW_TYPES[hint])
    is_null = np.array([each is None for each in values], bool)
    if get_origin(hint) is list:
        given = [each for each in values if each is not None]
        inner = _typed([*chain.from_iterable(given)], *get_args(hint))
        return _lists(inner, [*map(len, given)], is_null)
    if not is_dataclass(hint):
        raise TypeError(f"{hint} has no type in Arrow")
    fields = {
        name: _typed([each and get(each) for each in values], kind)
        for name, kind in get_type_hints(hint).items()
        for get in [attrgetter(name)]
    }
    return pa.StructArray.from_arrays([*fields.values()], [*fields], mask=pa.array(is_null))


def _lists(values: Any, lengths: int | Sequence[int], is_null: NDArray[np.bool_]) -> Any:
    """Cut an Arrow array into lists. `lengths` are of those that are not null."""
    pa, sizes = arrow(), np.zeros(1 + len(is_null), np.int32)
    sizes[1:][~is_null] = lengths
    return pa.ListArray.from_arrays(sizes.cumsum(dtype=np.int32), values, mask=pa.array(is_null))
