"""JSON Lines: on each line an object, or a bare string."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import orjson

from encoderq_ops.reading.rows import (
    BLANK,
    KEPT_FLAGS,
    Failure,
    InputLayout,
    Row,
    UnreadableFile,
    first_step,
    matches,
    place_of,
    whole_again,
)

# Python's own parser also takes NaN, lone surrogates, raw tabs and integers of any size.
_parse_leniently = json.JSONDecoder(strict=False).decode
# orjson reads an integer of more than 64 bits as a float, and so may have changed any other value.
_EXACT = frozenset([str, int, bool, type(None)])
_ABSENT = object()


def looks_like(head: list[str]) -> bool:
    with suppress(ValueError, RecursionError, StopIteration):
        return isinstance(_parse_leniently(next(filter(str.strip, head))), dict)
    return False


def read(head: list[str], rest: Iterator[str], layout: InputLayout) -> Iterator[Row]:
    _check(head, layout)
    column, id_column, keep = layout.text_column, layout.id_column, layout.keep
    for number, line in enumerate(chain(head, rest), 1):
        try:
            record = orjson.loads(line)
            text, name = record[column], record[id_column] if id_column else None
            is_usual = type(text) is str and (not id_column or type(name) in (str, int))
            if keep:
                name = tuple([record[each] for each in keep])
                is_usual = is_usual and _EXACT.issuperset(map(type, name))
        except (ValueError, LookupError, TypeError):
            is_usual = False
        yield (number, name, text) if is_usual else (number, *_unusual(line, layout))


def _check(head: list[str], layout: InputLayout) -> None:
    """A fault of the whole file stops it, where that of one line fails its row."""
    records: list[Any] = []
    for number, line in enumerate(head, 1):
        if not records and line.lstrip().startswith("["):
            raise UnreadableFile(
                "it is a JSON array, not one object to a line; `jq -c '.[]'` converts it"
            )
        try:
            records += [_parse_leniently(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            if not records:
                raise UnreadableFile(f"line {number} is {_not_json(error)}") from None
    if names := list({name: 0 for each in records if isinstance(each, dict) for name in each}):
        wanted = [(layout.text_column, "--column"), (layout.id_column, "--id-column")]
        for path, flag in [*wanted, *((each, KEPT_FLAGS) for each in layout.keep)]:
            if path and not matches(names, (step := first_step(names, path))[0]):
                place_of(names, path, flag)
            if path and step[1] and all(_field(each, path, _ABSENT) is _ABSENT for each in records):
                raise UnreadableFile(f"no record at its start has the field {path!r} (see {flag})")


def _unusual(line: str, layout: InputLayout) -> tuple[Any, str | Failure]:
    if not line.strip():
        return None, BLANK
    try:
        record = _parse_leniently(line)
    except (ValueError, RecursionError) as error:
        return None, Failure("malformed", f"the line is {_not_json(error)}")
    record = record if isinstance(record, dict) else {layout.text_column: record}
    text = _field(record, layout.text_column)
    name: Any = whole_again(_field(record, layout.id_column)) if layout.id_column else None
    if name is not None and type(name) not in (str, int):
        return None, Failure("no_id", "the id is neither a string nor a whole number")
    if layout.keep:
        name = tuple([_field(record, each) for each in layout.keep])
    if not isinstance(text, str):
        return name, Failure("no_text", f"there is no string in {layout.text_column!r}")
    return name, text


def _field(record: object, path: str, absent: object = None) -> Any:
    if not isinstance(record, dict):
        return absent
    name, rest = (path, "") if path in record else first_step(record, path)
    if name not in record:
        if len(places := matches(record, name)) != 1:
            return absent
        name = list(record)[places[0]]
    return _field(record[name], rest, absent) if rest else record[name]


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not one whole JSON value ({error.msg}: character {error.colno})"
    return "not JSON that can be read"
