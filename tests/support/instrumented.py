"""A gateway under uvicorn whose settings a test can replace, and that notes what runs where."""

import itertools
import struct
import sys
import threading

import yaml

from gateway import app
from gateway.tensors import tensor
from tests.support.servers import Gateway, wait_for

_counts = {"bytes_elements_on_the_loop": 0}
_edits = itertools.count()


class Instrumented(Gateway):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.command = [sys.executable, "-m", "uvicorn", "--factory", f"{__name__}:create_app"]
        self.command += ["--port", str(self.port), "--no-access-log", "--timeout-keep-alive=300"]

    def replace_settings(self, headers=None, **changes):
        """The settings become those that it started with, plus `changes`."""

        def reloads():
            text = self.http.get("/metrics", headers=headers).raise_for_status().text
            return next(line for line in text.splitlines() if 'reloads_total{result="ok"}' in line)

        before, settings = reloads(), {"port": self.port, **self._first_settings, **changes}
        (self.folder / "gateway.yaml").write_text(f"# {next(_edits)}\n{yaml.safe_dump(settings)}")
        wait_for(lambda: reloads() != before)

    def count(self, name):
        return self.http.get("/test/counts").json()[name]


class _LengthPrefix(struct.Struct):
    def unpack_from(self, *arguments):
        on_the_loop = threading.current_thread() is threading.main_thread()
        _counts["bytes_elements_on_the_loop"] += on_the_loop
        return super().unpack_from(*arguments)


def create_app():
    tensor._LENGTH = _LengthPrefix(tensor._LENGTH.format)
    application = app.create_app()

    @application.get("/test/counts")
    async def counts():
        return _counts

    return application
