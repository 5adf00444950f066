"""Finds a table's delimiter, quoting and header from its first lines."""

import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from encoderq_ops.reading.rows import InputLayout, UnreadableFile, listed, matches

# A table of one column has no delimiter, so commas in it are text. The csv module wants one.
NO_DELIMITER = "\uffff"
_DELIMITERS = ",;\t|"
_MOST_ROWS_ABOVE = 30

# Its first and last line, and its cells.
_Record = tuple[int, int, list[str]]


@dataclass(frozen=True, kw_only=True)
class Header:
    """A table's header, on the lines `first` to `last`. With none, `names` are numbers."""

    delimiter: str
    names: list[str]
    first: int
    last: int
    below: list[list[str]]
    may_be_data: bool = False

    @property
    def is_borne_out(self) -> bool:
        """Whether most rows below it have as many cells, and that is more than one."""
        alike = sum(len(cells) >= len(self.names) for cells in self.below)
        return len(self.names) > 1 and 2 * alike >= max(len(self.below), 1)


def find(head: list[str], layout: InputLayout) -> Header | None:
    """The first row that names the column, and better one that the rows below agree with."""
    if not layout.header:
        return _numbered(head, layout)
    found = []
    for delimiter in _delimiters(head, layout):
        records = _records(head, delimiter, layout)
        for place, (first, last, cells) in enumerate(records[: _MOST_ROWS_ABOVE + 1]):
            if matches(cells, layout.text_column):
                below = [cells for _, _, cells in records[place + 1 :]]
                own = delimiter if len(cells) > 1 else NO_DELIMITER
                found.append(
                    Header(
                        delimiter=own,
                        names=cells,
                        first=first,
                        last=last,
                        below=below,
                        may_be_data=_may_be_data(records, place),
                    )
                )
    return min(found, key=lambda x: (not x.is_borne_out, x.first, -len(x.names)), default=None)


def require(head: list[str], layout: InputLayout) -> Header:
    """Find the header or refuse. Data may hold the default name, but hardly a given one."""
    header = find(head, layout)
    if header is None:
        raise _explain_absence(head, layout)
    is_named = layout.column or (layout.id_column and matches(header.names, layout.id_column))
    if header.may_be_data and not is_named:
        raise _explain_absence(head, layout)
    return header


def _explain_absence(head: list[str], layout: InputLayout) -> UnreadableFile:
    tables = [_records(head, delimiter, layout) for delimiter in _delimiters(head, layout)]
    names = max((cells for table in tables for *_, cells in table[:1]), key=len, default=[])
    return UnreadableFile(
        f"no column is named {layout.text_column!r}; in the first row {listed(names)}. Choose one "
        "with --column NAME, or if there is no header, with --no-header --column NUMBER"
    )


def dialect(head: list[str], header: Header, layout: InputLayout) -> dict[str, Any]:
    """Settings for `csv.reader`."""
    quotes = layout.quotes
    if quotes is None:
        quotes = header.delimiter != "\t" or not _has_bare_quotes(head[header.last :])
    is_spaced = header.delimiter != "\t" and f"{header.delimiter} " in head[header.first - 1]
    return {
        "delimiter": header.delimiter,
        "quoting": csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        "skipinitialspace": is_spaced,
        "strict": True,
    }


def _may_be_data(records: list[_Record], place: int) -> bool:
    """Whether it goes on from a table above, or this delimiter leaves most rows below it whole."""
    top, (first, _, cells) = records[0][2], records[place]
    if place == 0 or len(cells) == 1:
        return False
    if len(top) == len(cells) and records[place - 1][1] == first - 1:
        # A title leaves cells empty. Of a header's, only that of pandas' index is.
        filled = [bool(name.strip()) for name in top]
        return sum(filled) > 1 and all(filled[1:])
    below = [len(cells) for *_, cells in records[place + 1 :]]
    return 2 * below.count(1) > len(below)


def _has_bare_quotes(lines: list[str]) -> bool:
    """Tab-separated files come quoted, from spreadsheets, and raw, from most else."""
    # What is left once each well-quoted cell is taken out. The last may go on past these lines.
    rest = re.sub(
        r'(?<![^\t\n])"(?:[^"]|"")*+(?:"(?![^\t\n])|(?<=\n)\Z)', "", "\n".join(lines) + "\n"
    )
    return '"' in rest


def _numbered(head: list[str], layout: InputLayout) -> Header:
    """Number the columns, by the delimiter that gives the most rows the same number of cells."""
    best, width, chosen = 0.5, 1, NO_DELIMITER
    preferred = "\t" if layout.input_format == "tsv" else ""
    declared = _declared(head)
    named, skipped = layout.delimiter or declared, 1 if declared else 0
    for delimiter in named or preferred + _DELIMITERS:
        records = _records(head[skipped:], delimiter, layout)
        for cells, times in Counter(len(cells) for *_, cells in records).most_common(1):
            share = times / len(records)
            if cells > 1 and share == best == 1 and delimiter != chosen != preferred:
                raise UnreadableFile(
                    f"cells may end at {chosen!r} or at {delimiter!r}; say which with --delimiter"
                )
            if cells > 1 and (share > best or named):
                best, width, chosen = share, cells, delimiter
    names = [str(number + 1) for number in range(width)]
    return Header(delimiter=chosen, names=names, first=1, last=skipped, below=[])


def _delimiters(head: list[str], layout: InputLayout) -> str:
    return layout.delimiter or _declared(head) or _DELIMITERS


def _declared(head: list[str]) -> str | None:
    """The delimiter that a first line for Excel declares."""
    found = re.fullmatch(r'"?sep=(.)"?', head[0], re.IGNORECASE) if head else None
    return found[1] if found else None


def _records(head: list[str], delimiter: str, layout: InputLayout) -> list[_Record]:
    """Give the records that are not blank."""
    quoting: Any = csv.QUOTE_NONE if layout.quotes is False else csv.QUOTE_MINIMAL
    lines = (line + "\n" for line in head)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True)
    records, done = [], 0
    with suppress(csv.Error):
        for cells in reader:
            if any(map(str.strip, cells)):
                records.append((done + 1, reader.line_num, cells))
            done = reader.line_num
    return records
