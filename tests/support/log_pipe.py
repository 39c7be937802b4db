"""A pipe for a server's output, which is read only on request."""

import contextlib
import json
import os
import shlex


class LogPipe:
    def __init__(self, folder):
        path = folder / "pipe"
        os.mkfifo(path)
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._text = b""
        self.prefix = ["sh", "-c", f'exec "$@" >{shlex.quote(str(path))} 2>&1', "sh"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def read(self):
        """Empties the pipe, and returns every whole line so far. Each must be JSON."""
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._fd, 2**20):
                self._text += data
        return [json.loads(line) for line in self._text.split(b"\n")[:-1]]
