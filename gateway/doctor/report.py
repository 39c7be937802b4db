"""The table that `doctor` prints."""

import enum
from typing import NamedTuple


class Result(enum.StrEnum):
    PASSED = "passed"
    NOTE = "note"  # it works, but could be better
    UNVERIFIED = "could not verify"
    FAILED = "failed"


class Finding(NamedTuple):
    check: str
    result: str
    found: str
    fix: str = ""


def print_findings(findings: list[Finding]) -> None:
    width = max(len(finding.check) for finding in findings)
    result_width = max(len("RESULT"), *(len(finding.result) for finding in findings))
    for check, result, found, fix in [Finding("CHECK", "RESULT", "FOUND"), *findings]:
        indent = "\n" + " " * (width + result_width + 4)
        text = found + (f"\nfix: {fix}" if fix else "")
        print(f"{check:{width}}  {result:{result_width}}  {indent.join(text.splitlines())}")
