"""Turns the text of a cell into JSON, digit for digit. The gateway checks ranges. No I/O."""

import re

from gateway.batch.rows import BadRow
from gateway.errors import quoted

_OTHER = {".": ",", ",": "."}
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:e[+-]?[0-9]+|E-[0-9]+)?")
_NUMBER = {
    mark: re.compile(
        r"(?P<sign>[+\u2212-]?)(?P<whole>[0-9]*|[1-9][0-9]{0,2}"
        rf"(?P<group>[{other} '\u2019\xa0\u202f])[0-9]{{3}}(?:(?P=group)[0-9]{{3}})*)"
        rf"(?:[{mark}](?P<fraction>[0-9]*))?(?(group)|(?P<exponent>[eE][+-]?[0-9]+)?)"
    )
    for mark, other in _OTHER.items()
}
# In cells joined by NUL. Such a number reads both ways.
_DOUBTFUL = {
    mark: re.compile(rf"(?<![^\0])\s*[+\u2212-]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}\s*(?![^\0])")
    for mark in _OTHER
}
_ROUNDED_BY_EXCEL = re.compile(r"-?[1-9](\.[0-9]{1,5})?E\+1[1-9]")
_NOT_FINITE = {"nan": '"NaN"'} | {
    sign + word: f'"{sign.strip("+")}Infinity"'
    for sign in ("", "+", "-")
    for word in ("inf", "infinity")
}
_BOOLS = {"true": "true", "false": "false", "1": "true", "0": "false"}


def _read(text: str, mark: str) -> str | None:
    found = _NUMBER[mark].fullmatch(text)
    if not found or not (found["whole"] or found["fraction"]):
        return None
    whole = re.sub(r"\D", "", found["whole"]).lstrip("0") or "0"
    fraction = f".{found['fraction']}" if found["fraction"] else ""
    return f"{'-' * (found['sign'] not in ('', '+'))}{whole}{fraction}{found['exponent'] or ''}"


def is_number(cell: str) -> bool:
    text = cell.strip()
    return bool(_read(text, ".") or _read(text, ",")) or text.lower() in _NOT_FINITE


def to_json(cell: str, datatype: str, marks: str) -> str:
    """`marks` are the decimal marks to try, in order."""
    text = cell.strip()
    if datatype == "BOOL":
        if value := _BOOLS.get(text.lower()):
            return value
        raise BadRow(f"{quoted(cell, 40)} is not a BOOL; write true or false")
    if marks[0] == "." and _JSON_NUMBER.fullmatch(text):
        return text
    for mark in marks:
        if value := _read(text, mark):
            if "INT" in datatype and _ROUNDED_BY_EXCEL.fullmatch(value):
                raise BadRow(
                    f"{text} is how a spreadsheet rounds a long integer; "
                    "format the column as text, and write every digit"
                )
            return value
    if value := _NOT_FINITE.get(text.lower()):
        return value
    if not text:
        raise BadRow("the cell is empty; write a number" + ", or NaN" * ("INT" not in datatype))
    raise BadRow(
        f"{quoted(cell, 40)} is not a number, as {datatype} needs; write it like -12{marks[0]}5"
    )


class DecimalMark:
    """Learns from a whole file whether its 1,234 or 1.234 is a fraction."""

    def __init__(self, separator: str) -> None:
        self._usual = {"."} if separator == "," else set()
        self._proven: set[str] = set()
        self._doubts: dict[str, tuple[int, str]] = {}  # the first line and cell, by mark

    def see(self, line: int, cells: list[str]) -> None:
        joined = "\0".join(cells)
        for mark, other in _OTHER.items():
            if mark not in joined:
                continue
            if mark not in self._doubts and (found := _DOUBTFUL[mark].search(joined)):
                self._doubts[mark] = line, found[0].strip()
            if mark not in self._proven and any(
                mark in text and _read(text, mark) and not _read(text, other)
                for text in map(str.strip, cells)
            ):
                self._proven.add(mark)

    def doubt(self) -> tuple[int, str] | None:
        """A cell that the rest of the file does not show to be a fraction, and its line."""
        known = self._proven or self._usual
        return min((where for mark, where in self._doubts.items() if known != {mark}), default=None)

    @property
    def marks(self) -> str:
        return ",." if self._proven == {","} else ".,"
