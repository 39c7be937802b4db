"""An input file that is read several times, and must stay the same."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from gateway.batch.rows import MOST_ROW_BYTES
from gateway.errors import SetupError


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self._stamp = self._stamp_now()
        with path.open("rb") as file:
            self._encoding = encoding or json.detect_encoding(file.read(4))
            file.seek(0)
            self.fingerprint = hashlib.file_digest(file, "sha256").hexdigest()

    def lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self._encoding, newline="") as file:
                line = file.readline(MOST_ROW_BYTES).removeprefix("\ufeff")
                while line:
                    if len(line) >= MOST_ROW_BYTES:
                        raise SetupError(
                            f"{self.path} has a line of over {MOST_ROW_BYTES >> 20} MiB; "
                            "put each row on a line of its own"
                        )
                    yield line
                    line = file.readline(MOST_ROW_BYTES)
        except UnicodeError as error:
            near = ""
            if isinstance(error, UnicodeDecodeError):
                near = f" near {error.object[max(error.start - 20, 0) : error.end + 10]!r}"
            raise SetupError(
                f"{self.path} is not {self._encoding} text{near}; save it as UTF-8, "
                "or name its encoding, as in --encoding cp1252"
            ) from None
        except LookupError:
            raise SetupError(f"--encoding {self._encoding} is not known; try cp1252") from None

    def check_unchanged(self) -> None:
        if self._stamp_now() != self._stamp:
            raise SetupError(
                f"{self.path} changed during the run; restore it to go on, "
                "or give another --out to start again"
            )

    def _stamp_now(self) -> tuple[int, int, int]:
        stat = os.stat(self.path)
        return stat.st_ino, stat.st_size, stat.st_mtime_ns
