"""A .csv or .tsv file."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from gateway.batch.cells import DecimalMark
from gateway.batch.columns import Columns
from gateway.batch.header import find_header
from gateway.batch.rows import BadRow, Row
from gateway.batch.target import Target
from gateway.batch.text_file import TextFile
from gateway.errors import SetupError, quoted

_HEAD_LINES = 100
_MOST_CELL_CHARACTERS = 2**24


@dataclass(frozen=True)
class Format:
    """What the user has said of the file."""

    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header: int | None = None
    quotes: str | None = None  # "csv", or "none" if they are ordinary characters


class Table(TextFile):
    def __init__(self, path: Path, said: Format, target: Target, keep: list[str]) -> None:
        super().__init__(path, said.encoding)
        self._quotes = said.quotes
        csv.field_size_limit(_MOST_CELL_CHARACTERS)
        head = list(islice(self.lines(), _HEAD_LINES + (said.header or 0))) or [""]
        try:
            self._header = find_header(head, target, keep, said.separator, said.header)
        except SetupError as error:
            raise SetupError(f"{path}: {error}") from None
        header_line = self._header.record.line
        names = self._header.record.cells
        if self._header.is_spaced:
            names = [name.strip(' "') for name in names]
        sample = [record for _, record in islice(self._records(), _HEAD_LINES)]
        try:
            self._columns = Columns(names, sample, target, keep)
        except SetupError as error:
            raise SetupError(f"{path}, line {header_line or 1}: {error}") from None
        self.notes = self._columns.notes()
        if header_line > 1:
            self.notes.append(f"The header is on line {header_line}; all above it is left out.")
        decimal, numeric = DecimalMark(self._header.separator), self._columns.numeric
        self.total = 0
        for line, record in self._records():
            self.total += 1
            if len(record) >= len(names):
                decimal.see(line, [record[index] for index in numeric])
        if not said.decimal and (doubt := decimal.doubt()):
            raise SetupError(
                f"{path}, line {doubt[0]}: {quoted(doubt[1])} may be a fraction or thousands; "
                "give the file's decimal mark, as --decimal . or --decimal ,"
            )
        self._marks = said.decimal or decimal.marks

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each data row, and the line on which it begins."""
        header = self._header
        above = end = header.record.end
        reader = csv.reader(
            islice(self.lines(), above, None),
            delimiter=header.separator,
            skipinitialspace=header.is_spaced,
            quoting=csv.QUOTE_NONE if self._quotes == "none" else csv.QUOTE_MINIMAL,
            strict=True,  # or an open quote would swallow the rows after it
        )
        try:
            for record in reader:
                if above + reader.line_num > end + 1 and self._may_be_rows(record):
                    raise SetupError(
                        f"{self.path}, line {end + 1}: a quoted value holds lines with tabs, which "
                        "may be rows; give --quotes none if they are, or else --quotes csv"
                    )
                if "".join(record).strip():
                    yield end + 1, record
                end = above + reader.line_num
        except csv.Error as error:
            raise SetupError(
                f"{self.path}, line {end + 1}: a quoted value does not end properly ({error}); "
                'put quotes around the whole value, and write each quote inside it as "", '
                "or give --quotes none if quotes are ordinary characters in this file"
            ) from None

    def _may_be_rows(self, record: list[str]) -> bool:
        """Many programs write tab-separated text with no quoting."""
        is_in_doubt = self._header.separator == "\t" and not self._quotes
        return is_in_doubt and any("\t" in cell.partition("\n")[2] for cell in record)

    def rows(self, skip: int) -> Iterator[Row]:
        for number, (_, record) in islice(enumerate(self._records(), 1), skip, None):
            row = Row(number)
            try:
                self._columns.fill(row, record, self._marks)
            except BadRow as fault:
                row.fault = fault.with_traceback(None)
            yield row
