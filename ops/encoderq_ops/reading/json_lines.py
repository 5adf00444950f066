"""JSON Lines: on each line an object, or a bare string."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import orjson

from encoderq_ops.reading.rows import (
    BLANK,
    Failure,
    Id,
    InputLayout,
    Row,
    UnreadableFile,
    matches,
    place_of,
    whole_again,
)

# Python's own parser also takes NaN, lone surrogates, raw tabs and integers of any size.
_parse_leniently = json.JSONDecoder(strict=False).decode


def looks_like(head: list[str]) -> bool:
    with suppress(ValueError, RecursionError, StopIteration):
        return isinstance(_parse_leniently(next(filter(str.strip, head))), dict)
    return False


def read(head: list[str], rest: Iterator[str], layout: InputLayout) -> Iterator[Row]:
    _check(head, layout)
    column, id_column = layout.text_column, layout.id_column
    for number, line in enumerate(chain(head, rest), 1):
        try:
            record = orjson.loads(line)
            text, name = record[column], record[id_column] if id_column else None
            is_usual = type(text) is str and (not id_column or type(name) in (str, int))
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
        for wanted, flag in ((layout.text_column, "--column"), (layout.id_column, "--id-column")):
            if wanted and not matches(names, wanted):
                place_of(names, wanted, flag)


def _unusual(line: str, layout: InputLayout) -> tuple[Id, str | Failure]:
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
    if not isinstance(text, str):
        return name, Failure("no_text", f"there is no string in {layout.text_column!r}")
    return name, text


def _field(record: dict[str, Any], wanted: str) -> Any:
    places = matches(record, wanted)
    return list(record.values())[places[0]] if len(places) == 1 else None


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not one whole JSON value ({error.msg}: character {error.colno})"
    return "not JSON that can be read"
