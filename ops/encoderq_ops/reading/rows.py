"""What every format is read into."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from encoderq import EncoderqError

Format = Literal["text", "csv", "tsv", "jsonl", "parquet", "document"]
DEFAULT_COLUMN = "text"
KEPT_FLAGS = "--keep and --query-column"
_MOST_EXACT_FLOAT = 1 << 53


class UnreadableFile(EncoderqError):
    """A file cannot be read. The message names it, the line if there is one, and the way out."""


class Failure(NamedTuple):
    """Why a row has no result. The message never quotes the row."""

    code: str
    message: str


BLANK = Failure("no_text", "the row is blank")

Id = str | int | None
# The line on which the row starts; its id, or else what is kept of it; and its text. What is kept
# is a tuple of values, or `ArrowRows`, or None if it cannot be told. A plain tuple is the quickest.
Row = tuple[int, Any, str | Failure]


class ArrowRows(NamedTuple):
    """The kept columns of some rows of Parquet, from the row on `line` on."""

    line: int
    columns: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class InputLayout:
    """What the user has said about a file. `None` leaves it to be found out."""

    input_format: Format | None = None
    column: str | None = None
    id_column: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool = True
    quotes: bool | None = None
    keep_blank_rows: bool = False
    #: Further columns to read, in place of `id_column`.
    keep: tuple[str, ...] = ()
    #: Whether the white space around a text stays, as it must if results point into the text.
    keeps_space: bool = False
    may_be_empty: bool = False

    @property
    def text_column(self) -> str:
        return self.column or DEFAULT_COLUMN

    @property
    def names_columns(self) -> bool:
        return bool(self.column or self.id_column or self.keep)


class Notes:
    """What was guessed or left out, so that none of it happens in silence."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, int | None]] = {}

    def add(self, what: str, line: int | None = None) -> None:
        times, first = self._seen.get(what, (0, line))
        self._seen[what] = (times + 1, first)

    def take_guesses(self) -> list[str]:
        """The notes so far that are about the whole file. `sentences` then leaves them out."""
        guesses = [what for what, (_, line) in self._seen.items() if line is None]
        for what in guesses:
            del self._seen[what]
        return guesses

    def sentences(self) -> list[str]:
        return [
            what if line is None else f"{what}: {times:,}, the first on line {line}"
            for what, (times, line) in self._seen.items()
        ]


def whole_again(value: object) -> object:
    """pandas writes a column of integers as floats, once one of them is missing."""
    if isinstance(value, float) and value.is_integer() and abs(value) < _MOST_EXACT_FLOAT:
        return int(value)
    return value


def matches(names: Iterable[str], wanted: str) -> list[int]:
    """The places of a column's name: as it is spelled, or else in any case."""
    bare = [name.strip() for name in names]
    exact = [place for place, name in enumerate(bare) if name == wanted.strip()]
    folded = wanted.strip().casefold()
    return exact or [place for place, name in enumerate(bare) if name.casefold() == folded]


def first_step(names: Iterable[str], wanted: str) -> tuple[str, str]:
    """Split a path such as `meta.title` into a name and the rest, unless it is a name itself."""
    if matches(names, wanted):
        return wanted, ""
    name, _, rest = wanted.partition(".")
    return (name, rest) if rest and matches(names, name) else (wanted, "")


def place_of(names: list[str], wanted: str, flag: str) -> int:
    places = matches(names, wanted)
    if len(places) > 1:
        raise UnreadableFile(f"{len(places)} columns are named {wanted!r}; rename all but one")
    if not places:
        raise UnreadableFile(f"no column is named {wanted!r} (see {flag}); {listed(names)}")
    return places[0]


def listed(names: Iterable[str]) -> str:
    """Short, and with nothing in it that a terminal would obey."""
    return "there are " + ", ".join(repr(name[:40]) for name in list(names)[:20])
