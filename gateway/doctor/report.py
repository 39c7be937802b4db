"""The table that `doctor` prints."""

from typing import NamedTuple


class Finding(NamedTuple):
    check: str
    result: str  # ok, note or FAULT
    found: str
    fix: str = ""


def print_findings(findings: list[Finding]) -> None:
    width = max(len(finding.check) for finding in findings)
    for check, result, found, fix in [Finding("CHECK", "RESULT", "FOUND"), *findings]:
        indent = "\n" + " " * (width + 10)
        text = found + (f"\nfix: {fix}" if fix else "")
        print(f"{check:{width}}  {result:6}  {indent.join(text.splitlines())}")
