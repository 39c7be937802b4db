"""The models of these tests, and the command as a process."""

import json
import subprocess

from tests.support.repository import ModelSource, both, tensor
from tests.support.servers import COMMAND, Server, wait_for

BATCHING = "max_batch_size: 8 dynamic_batching {}\n"
ROWS = ModelSource(
    "rows", BATCHING + both("ID", "INT32", [1]) + tensor("output", "ROWS", "INT32", [1])
)


def write_ids(folder, ids):
    (folder / "in.csv").write_text("ID\n" + "".join(f"{each}\n" for each in ids))


class Run(Server):
    """Launched at once. It reads in.csv and writes out.jsonl, unless told otherwise."""

    def __init__(self, folder, url, model, *flags, source="in.csv", env=None, prefix=()):
        self.out = folder / "out.jsonl"
        words = ["batch", folder / source, "--model", model, "--out", self.out, "--url", url]
        logs = folder / f"run-{len(list(folder.glob('run-*')))}"
        super().__init__(logs, [*prefix, *COMMAND, *words, *flags], env)
        self.launch()

    def ended(self, code):
        try:
            assert self.process.wait(150) == code, self.log()
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            raise
        assert "Traceback" not in self.log(), self.log()
        return self

    def wait_for_rows(self, count):
        wait_for(
            lambda: self.out.exists() and self.out.read_bytes().count(b"\n") >= count, every=0.01
        )

    def lines(self):
        return [json.loads(line) for line in self.out.read_bytes().splitlines()]

    def ids(self):
        """Each row's answer, or the code of its error."""
        lines = self.lines()
        assert [line["row"] for line in lines] == list(range(1, len(lines) + 1))
        return [line.get("code") or line["outputs"]["ID"][0] for line in lines]


def ran(triton, model):
    """The ids that the model has seen, without the zeros of probes."""
    return [each for line in triton.control(model).lines() for each in json.loads(line) if each]
