"""A .jsonl file, in which each line is the `inputs` of one request."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import orjson

from gateway.batch.rows import BadRow, Misfit, Row, dump_json, parse_json
from gateway.batch.target import Target
from gateway.batch.text_file import TextFile
from gateway.errors import SetupError, nearest, quoted


class JsonLines(TextFile):
    def __init__(self, path: Path, encoding: str | None, target: Target, keep: list[str]) -> None:
        super().__init__(path, encoding)
        self._inputs, self._keep = target.inputs, keep
        if next(self._filled(), "").strip() == "[":
            raise SetupError(
                f"{path} holds one JSON array; write one object on each line, as `jq -c '.[]'` does"
            )
        self.total = sum(1 for _ in self._filled())

    def _filled(self) -> Iterator[str]:
        return (line for line in self.lines() if not line.isspace())

    def rows(self, skip: int) -> Iterator[Row]:
        for number, line in islice(enumerate(self._filled(), 1), skip, None):
            row = Row(number)
            try:
                self._fill(row, line)
            except BadRow as fault:
                row.fault = fault.with_traceback(None)
            yield row

    def _fill(self, row: Row, line: str) -> None:
        given = parse_json(line, "the line")
        if type(given) is not dict:
            raise Misfit('the line is not a JSON object; write each row as {"INPUT": value}')
        for name in self._keep:
            if name not in given:
                raise Misfit(f"there is no key {quoted(name)} to keep; {nearest(name, given)}")
            row.kept[name] = orjson.Fragment(dump_json(given[name], quoted(name)))
        for name, value in given.items():
            if name in self._inputs:
                row.set(name, value)
            elif name not in self._keep:
                raise Misfit(
                    f"the key {quoted(name)} is not an input; to copy it to the output, add "
                    f"--keep {quoted(name)}; for an input, {nearest(name, self._inputs)}"
                )
