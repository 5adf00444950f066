"""CSV and TSV."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from encoderq_ops.reading import header as headers
from encoderq_ops.reading.header import Header
from encoderq_ops.reading.rows import (
    BLANK,
    KEPT_FLAGS,
    Failure,
    InputLayout,
    Notes,
    Row,
    UnreadableFile,
    place_of,
)

_LONGEST_CELL_CHARS = 1 << 24
_QUOTES = "if quotes are only text in this file, add --no-quotes"


def looks_like(head: list[str], layout: InputLayout) -> bool:
    """Spreadsheets also save tables as .txt."""
    header = headers.find(head, layout)
    if header is None or not header.is_borne_out:
        return False
    return all(len(cells) == len(header.names) for cells in header.below[:20])


def read(head: list[str], rest: Iterator[str], layout: InputLayout, notes: Notes) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL_CHARS)
    if not any(map(str.strip, head)):
        return
    header = headers.require(head, layout)
    if any(map(str.strip, head[: header.first - 1])):
        notes.add(f"line {header.first} was taken as the header, and what is above it left out")
    names = header.names
    is_obvious = not layout.header and len(names) == 1 and not layout.column
    at = 0 if is_obvious else place_of(names, layout.text_column, "--column")
    id_at = place_of(names, layout.id_column, "--id-column") if layout.id_column else None
    kept_at = [place_of(names, name, KEPT_FLAGS) for name in layout.keep]
    width, needed = _usual_width(header), max(at, id_at or 0, *kept_at) + 1

    for line, cells in _records(head, rest, header, layout):
        if isinstance(cells, Failure):
            yield line, None, cells
        elif not any(map(str.strip, cells)):
            yield line, None, BLANK
        elif not needed <= len(cells) <= width:
            # A stray delimiter may have moved any cell, so not even the id is sure.
            message = f"the row has {len(cells)} cell(s), and others have {width}"
            yield line, None, Failure("malformed", message)
        elif len(cells) > len(names) and any(map(str.strip, cells[len(names) :])):
            yield line, None, Failure("malformed", "the row goes on past the header's last cell")
        elif cells == names and layout.header and width > 1:
            notes.add("repeats of the header that were left out", line)
        else:
            if len(cells) < len(names):
                notes.add("rows with fewer cells than the header", line)
            kept = tuple([cells[n] for n in kept_at]) if kept_at else None
            yield line, kept if id_at is None else cells[id_at].strip(), cells[at]


def _usual_width(header: Header) -> int:
    """The usual number of cells. Some programs end rows, but not the header, with a delimiter."""
    width = len(header.names)
    widths = Counter(len(cells) for cells in header.below if not any(cells[width:]))
    usual = [cells for cells, times in widths.items() if 2 * times > len(header.below)]
    return max([width, *usual])


def _records(
    head: list[str], rest: Iterator[str], header: Header, layout: InputLayout
) -> Iterator[tuple[int, list[str] | Failure]]:
    """A fault that may have swallowed other rows stops the file. Any other fails its own row."""
    latest = ""

    def ended() -> Iterator[str]:
        nonlocal latest
        for latest in chain(head[header.last :], rest):
            yield latest + "\n"

    reader = csv.reader(ended(), **headers.dialect(head, header, layout))
    may_be_raw = header.delimiter == "\t" and layout.quotes is None
    done = header.last
    while True:
        cells: list[str] | Failure
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if header.last + reader.line_num > done + 1:
                raise UnreadableFile(
                    f"a quote that opens on line {done + 1} is not closed at a cell's end; "
                    f"mend it, or {_QUOTES}"
                ) from None
            failure = Failure("malformed", f"a quote is not closed at its cell's end; {_QUOTES}")
            cells = latest.split("\t") if may_be_raw else failure
        first, done = done + 1, header.last + reader.line_num
        if done > first and may_be_raw and any("\t" in x and "\n" in x for x in cells):
            raise UnreadableFile(
                f"lines {first} to {done} may be one quoted cell, or rows with stray quotes; say "
                "which with --quotes or --no-quotes"
            )
        yield first, cells
