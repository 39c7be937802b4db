"""FILE.state, beside the output: whose output it is, and which rows may have run."""

import errno
import fcntl
import os
import re
from pathlib import Path
from typing import Any

import orjson

from gateway.errors import SetupError

_MARK = b'{"written_by":"triton-gateway batch"'
_SIZE = 4096  # one page, which a kill cannot leave half written


def state_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.state")


def _is_whole(fields: dict[str, Any]) -> bool:
    match fields:
        case {"input": str(), "model": str(), "flags": str(), "first": str()}:
            settled, sent = fields.get("settled"), fields.get("sent")
            is_hex = type(sent) is str and re.fullmatch("[0-9a-f]+", sent)
            return type(settled) is int and settled >= 0 and bool(is_hex)
    return False


class State:
    """Holds a lock, which the system frees however the process ends."""

    def __init__(self, output: Path) -> None:
        self.path = state_path(output)
        self._file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self.fields = self._read(output)
        except BaseException:
            self.close()
            raise

    def _read(self, output: Path) -> dict[str, Any]:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                f"another run is writing {output}; wait for it, or give another --out"
            ) from None
        text = os.pread(self._file, _SIZE, 0)
        try:
            if not text:
                return {}
            if text.startswith(_MARK) and _is_whole(fields := dict(orjson.loads(text))):
                return fields
        except ValueError:
            pass
        raise SetupError(f"{self.path} is damaged, or in the way; move it, or give another --out")

    def save(self, **changes: Any) -> None:
        self.fields |= changes
        text = orjson.dumps({"written_by": "triton-gateway batch"} | self.fields).ljust(_SIZE)
        if os.pwrite(self._file, text, 0) < len(text):  # only the first write needs room
            os.ftruncate(self._file, 0)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def sync(self) -> None:
        os.fdatasync(self._file)

    def close(self) -> None:
        os.close(self._file)
