"""Finds a table's separator and its header, from the file's first lines. No I/O."""

import contextlib
import csv
import re
from collections import Counter
from typing import NamedTuple

from gateway.batch.cells import is_number
from gateway.batch.columns import folded, vector_input
from gateway.batch.target import Target
from gateway.errors import SetupError, quoted
from gateway.tensors.tensor import BYTES

SEPARATORS = ",;\t|"


class Record(NamedTuple):
    line: int  # on which it begins
    end: int
    cells: list[str]  # without the empty ones at its end


class Header(NamedTuple):
    separator: str
    record: Record

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator, and is thus no part of a value."""
        rest = self.record.cells[1:]
        return bool(rest) and all(cell.startswith(" ") for cell in rest)


def find_header(
    lines: list[str], target: Target, keep: list[str], separator: str | None, line: int | None
) -> Header:
    """`separator` and `line` are the user's word. Line 0 says that there is no header."""
    if stated := re.fullmatch(r'"?sep=(.)"?\1*\s*', lines[0], re.IGNORECASE):
        separator, lines = separator or stated[1], ["\n", *lines[1:]]
    tables = {each: _records(lines, each) for each in separator or SEPARATORS}
    if line:
        tables = {each: [r for r in records if r.line >= line] for each, records in tables.items()}
    if not (tables := {each: records for each, records in tables.items() if records}):
        raise SetupError("there is no header and no row")
    kept = [name for name in keep if not name.isdigit()]  # a column's number is also a value
    names, vector = set(map(folded, [*target.inputs, *kept])), vector_input(target)
    # Among the texts of a vector, its own name may as well be a value.
    in_a_row = names - {folded(vector.name)} if vector and vector.datatype == BYTES else names

    def matches(header: Header) -> int:
        cells = {folded(cell.strip(' "')) for cell in header.record.cells}
        return len(cells & (names if len(header.record.cells) == 1 else in_a_row))

    candidates = [
        Header(each, record)
        for each, records in tables.items()
        for record in records[: 1 if line else None]
    ]
    if line != 0 and matches(best := max(candidates, key=matches)):
        if not line and matches(best) == 1:
            _check_above(best.record, tables[best.separator])
        return best
    if not vector:
        raise SetupError(
            f"no header names an input; the first line is {quoted(lines[0].strip())}, and the "
            f"columns must be named {', '.join(map(quoted, target.inputs))}"
        )
    separator = max(tables, key=lambda each: _likeness(tables[each]))
    full = _full(tables[separator])
    if line == 0:
        numbers = [str(number + 1) for number in range(len(full[0].cells))]
        return Header(separator, Record(0, int(bool(stated)), numbers))
    if line:
        return Header(separator, tables[separator][0])
    if vector.datatype == BYTES or _has_number(full[0]):
        kind = "text" if vector.datatype == BYTES else "numbers"
        raise SetupError(
            f"line {full[0].line} holds {kind}, so it may be a header or a row; "
            f"give --header {full[0].line} if it is the header, or --header 0 if there is none"
        )
    if full[1:] and not _has_number(full[1]):
        raise SetupError(
            f"line {full[0].line} or line {full[1].line} may be the header; "
            "give the number of its line as --header"
        )
    return Header(separator, full[0])


def _check_above(header: Record, records: list[Record]) -> None:
    """A title is one line, or is narrower than the table, or has an empty line below it."""
    above = [each for each in records if each.line < header.line]
    wide = [each for each in above if len(each.cells) >= len(header.cells)]
    if len(wide) > 1 and above[-1].end + 1 == header.line:
        raise SetupError(
            f"line {header.line} names an input, but the lines above it look like rows; give the "
            "header's line as --header, and name a column after each input"
        )


def _records(lines: list[str], separator: str) -> list[Record]:
    reader, records, end = csv.reader(lines, delimiter=separator), [], 0
    with contextlib.suppress(csv.Error):
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                records.append(Record(end + 1, reader.line_num, cells))
            end = reader.line_num
    return records


def _full(records: list[Record]) -> list[Record]:
    """Those from the first that is as wide as the table, which a title is not."""
    widths = Counter(len(record.cells) for record in records[len(records) // 2 :])
    width = max(widths, key=lambda each: (widths[each], each))
    first = next(
        index
        for index, record in enumerate(records)
        if len(record.cells) >= width or all(map(is_number, record.cells))
    )
    return records[first:]


def _has_number(record: Record) -> bool:
    return any(is_number(c) or c.strip().lower() in ("true", "false") for c in record.cells)


def _likeness(records: list[Record]) -> tuple[bool, float]:
    """A wrong separator leaves a row in one piece, or leaves pieces that are not numbers."""
    cells = [cell for record in records[len(records) // 2 :] for cell in record.cells]
    return len(_full(records)[0].cells) > 1, sum(map(is_number, cells)) / len(cells)
