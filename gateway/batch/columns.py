"""Which column of a table fills which input. No I/O."""

import math
import re
import unicodedata
from collections.abc import Iterable

from gateway.batch import cells
from gateway.batch.rows import BadRow, Misfit, Row, parse_json
from gateway.batch.target import Target
from gateway.errors import SetupError, nearest, quoted
from gateway.tensors.model import TensorSpec
from gateway.tensors.tensor import BYTES

# As in id, user_id, userId and id_user, and the names that pandas gives to its index.
_ID = re.compile(r"(?i:(^|[\W_])(uu|gu)?id$|^id[\W_]\D|^index$|^unnamed: \d+$)|[a-z\d]I[dD]$")


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def vector_input(target: Target) -> TensorSpec | None:
    """The input that may have a column for each of its values."""
    specs = target.required or list(target.inputs.values())
    if len(specs) != 1 or not (dims := specs[0].dims):
        return None
    one_row = all(length in (1, -1) for length in dims[:-1])
    return specs[0] if one_row and (dims[-1] > 1 or _is_open_vector(specs[0])) else None


def _is_open_vector(spec: TensorSpec) -> bool:
    return spec.dims[-1] == -1 and spec.datatype != BYTES


def _stray(names: list[str]) -> str | None:
    """Where any number of values fits, a forgotten --keep would silently change every answer."""
    unnumbered = [name for name in names if not re.search(r"\d", name)]
    odd = unnumbered if len(names) - len(unnumbered) > 1 else []
    forms = {re.sub(r"\d+", "0", name) for name in names}
    are_alike = len(names) > 1 and len(forms) == 1 and forms != {"Unnamed: 0"}
    ids = [] if are_alike else [n for n in names if _ID.search(unicodedata.normalize("NFKC", n))]
    return next(iter([*ids, *odd]), None)


class Columns:
    def __init__(
        self, header: list[str], sample: list[list[str]], target: Target, keep: list[str]
    ) -> None:
        """`sample` holds the first rows."""
        # A column with no name, such as pandas' index, is kept by its number.
        numbers = [str(n) if str(n) in keep else "" for n in range(1, len(header) + 1)]
        self._header = [
            name.strip() or number for name, number in zip(header, numbers, strict=True)
        ]
        self._inputs = target.inputs
        self._kept = {name: self._find_kept(name, keep) for name in keep}
        found = {name: self._find(name, target.inputs) for name in target.inputs}
        self._named = {name: index for name, index in found.items() if index is not None}
        self._unnamed = [index for index, name in enumerate(self._header) if not name]
        self._vector = vector_input(target)
        if self._vector and self._has_one_column(self._vector, sample):
            self._vector = None
        elif self._vector:
            self._named.pop(self._vector.name, None)  # as for the columns x, y, z of an input X
        used = {*self._kept.values(), *self._named.values(), *self._unnamed}
        self._values = [index for index in range(len(header)) if index not in used]
        self._check(target)
        numeric = [i for name, i in self._named.items() if target.inputs[name].datatype != BYTES]
        is_numeric = self._vector and self._vector.datatype != BYTES
        self.numeric = numeric + (self._values if is_numeric else [])

    def notes(self) -> list[str]:
        """Names alone do not show every forgotten --keep."""
        if not self._vector or self._vector.dims[-1] != -1:
            return []
        first, last = (quoted(self._header[self._values[index]]) for index in (0, -1))
        return [f"The columns from {first} to {last} fill {self._vector.label}."]

    def _find(self, name: str, rivals: Iterable[str]) -> int | None:
        """Its exact name, or else in another case, unless that is the name of a rival."""
        found = [i for i, each in enumerate(self._header) if each == name] or [
            i
            for i, each in enumerate(self._header)
            if folded(each) == folded(name) and each not in rivals
        ]
        if len(found) > 1:
            raise SetupError(f"{len(found)} columns are named {quoted(name)}; rename all but one")
        return found[0] if found else None

    def _find_kept(self, name: str, keep: list[str]) -> int:
        if (index := self._find(name, keep)) is None:
            hint = nearest(name, self._header)
            raise SetupError(f"there is no column {quoted(name)} to keep; {hint}")
        return index

    def _has_one_column(self, spec: TensorSpec, sample: list[list[str]]) -> bool:
        if (index := self._named.get(spec.name)) is None:
            return False
        has_lists = any(c.lstrip().startswith("[") for row in sample for c in row[index:][:1])
        return has_lists or (spec.dims[-1] == -1 and self._header[index] == spec.name)

    def _check(self, target: Target) -> None:
        names = [self._header[index] for index in self._values]
        if not (vector := self._vector):
            if names:
                raise SetupError(
                    f"the column {quoted(names[0])} is not an input; to copy it to the output, add "
                    f"--keep {quoted(names[0])}; for an input, {nearest(names[0], target.inputs)}"
                )
            if missing := [spec for spec in target.required if spec.name not in self._named]:
                raise SetupError(f"no column is named after {missing[0].label}; add one")
            return
        if not names or vector.dims[-1] not in (-1, len(names)):
            wanted = vector.dims[-1] if vector.dims[-1] > 0 else "one or more"
            shown = ", ".join(map(quoted, names if len(names) < 9 else [*names[:4], *names[-4:]]))
            raise SetupError(
                f"{vector.label} takes {wanted} values, and {len(names)} columns are not kept "
                f"({'such as ' * (len(names) > 8)}{shown}); give it a column for each value, "
                "and name each other column with --keep"
            )
        if vector.dims[-1] == -1 and (stray := _stray(names)):
            raise SetupError(
                f"the column {quoted(stray)} does not look like a value of {vector.label}; to copy "
                f"it to the output, add --keep {quoted(stray)}; if it is a value, number all the "
                "values' columns, as in v1, v2, v3"
            )

    def fill(self, row: Row, record: list[str], marks: str) -> None:
        width = len(self._header)
        row.kept = {name: record[i] for name, i in self._kept.items() if i < len(record)}
        if len(record) < width or "".join(record[width:]).strip():
            raise Misfit(
                f"the row has {len(record)} cells, and the header has {width}; give it a cell for "
                "each column, and put quotes around a value that holds the separator"
            )
        for index in self._unnamed:
            if record[index].strip():
                raise Misfit(
                    f"column {index + 1} has no name; give it one, or add --keep {index + 1}"
                )
        for name, index in self._named.items():
            spec, cell = self._inputs[name], record[index]
            if spec.optional and not (cell if spec.datatype == BYTES else cell.strip()):
                continue
            if spec.datatype == BYTES and abs(math.prod(spec.dims)) == 1:
                row.set(name, cell)
            elif cell.lstrip().startswith("["):
                row.set(name, parse_json(cell, spec.label))
            elif spec.datatype == BYTES:
                row.set(name, cell)
            else:
                row.values[name] = self._json(spec, record, index, marks).encode()
                row.shapes[name] = ()
        if vector := self._vector:
            rank = len(vector.dims)
            if vector.datatype == BYTES:
                row.set(vector.name, [record[index] for index in self._values])
            else:
                values = [self._json(vector, record, index, marks) for index in self._values]
                row.values[vector.name] = f"[{','.join(values)}]".encode()
            row.values[vector.name] = (
                b"[" * (rank - 1) + row.values[vector.name] + b"]" * (rank - 1)
            )
            row.shapes[vector.name] = (*(1,) * (rank - 1), len(self._values))

    def _json(self, spec: TensorSpec, record: list[str], index: int, marks: str) -> str:
        try:
            return cells.to_json(record[index], spec.datatype, marks)
        except BadRow as fault:
            raise BadRow(f"{spec.label}, column {quoted(self._header[index])}: {fault}") from None
