"""Follows a guide as its reader would.

A code block whose first line is `# NAME` is a file to save. An `sh` block is a command. A `console`
block holds commands with their output, in which `…` stands for any text.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.servers import MEMORY_CAP, Server, free_port, wait_for

ROOT = Path(__file__).parents[2]
_SIGNS_OF_FAILURE = "  failed  ", "The first to fail"  # in the output of `doctor`, and of `batch`


def blocks(page):
    """The language and the text of each code block."""
    text = (ROOT / "docs" / page).read_text()
    # These formats have no comments, so the sentence before names the file.
    text = re.sub(r"`(\S+)`:\n\n```(?:csv|jsonl)\n", r"\g<0># \1\n", text)
    found = re.findall(r"^```(\w+)\n(.*?)^```$", text, re.M | re.S)
    assert found, f"{page} has nothing to follow"
    return found


class Reader:
    """Works in a stand-in for a clone, whose .venv has the gateway's command and no pip."""

    def __init__(self, folder):
        self.folder, self.port, self.is_serving = folder, free_port(), False
        shutil.copy(ROOT / "Makefile", folder)
        command = folder / ".venv/bin/triton-gateway"
        command.parent.mkdir(parents=True)
        command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m gateway "$@"\n')
        command.chmod(0o755)

    def shell(self, command):
        if re.search(r"triton-gateway (batch|replay) ", command):
            command += " --url localhost:8080"
        command = command.replace("localhost:8080", f"localhost:{self.port}")
        command = re.sub(r"^make ", "make --old-file=.venv/.run ", command)
        command = re.sub(r"^curl ", "curl --silent --show-error --noproxy '*' ", command)
        folder = shlex.quote(str(self.folder))
        script = f"ulimit -d {MEMORY_CAP // 1024} && cd {folder} && exec {command}"
        env = {
            "GATEWAY_PORT": str(self.port),
            "PYTHONPATH": str(ROOT),
            # An outer `make test` would pass its own on.
            "MAKEFLAGS": "",
            "VENV": ".venv",
            # The examples then start without the model that needs a download.
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(self.folder / "no-weights"),
        }
        return Server(self.folder, ["bash", "-c", script], env)

    def run(self, command, shown=""):
        shell = self.shell(command)
        done = subprocess.run(
            shell.command, env=shell.env, capture_output=True, text=True, timeout=90
        )
        pattern = ".*".join(re.escape(part) for part in " ".join(shown.split()).split("…"))
        printed = f"$ {command}\n{done.stdout}{done.stderr}"
        assert re.fullmatch(pattern, " ".join(done.stdout.split())), printed
        assert done.returncode == any(sign in shown for sign in _SIGNS_OF_FAILURE), printed

    def follow(self, page, run=None):
        """From top to bottom. `run` stands in for `self.run`. A `text` block is only to be read."""
        run = run or self.run
        with contextlib.ExitStack() as running:
            for language, text in blocks(page):
                if name := re.match(r"# (\S+)\n", text):
                    self.save(name[1], text[name.end() :])
                elif language == "console":
                    for command, shown in exchanges(text):
                        run(command, shown)
                elif text.startswith("make run"):
                    running.enter_context(self.serving(text.strip()))
                elif language == "sh":
                    for command in text.splitlines():
                        run(command, "")
                else:
                    assert language == "text", f"this test cannot follow the block:\n{text}"

    @contextlib.contextmanager
    def serving(self, command):
        server = self.shell(command).launch()
        ready = f"http://127.0.0.1:{self.port}/health/ready"
        server.wait_until(lambda: httpx.get(ready, trust_env=False, verify=False).is_success)
        self.is_serving = True
        try:
            yield
        finally:
            self.is_serving = False
            server.stop()

    def save(self, name, text):
        """Waits until a running gateway has applied its config file."""
        reloads = self._reloads() if self.is_serving and name == "gateway.yaml" else None
        (self.folder / name).write_text(text)
        if reloads is not None:
            wait_for(lambda: self._reloads() > reloads)

    def _reloads(self):
        """With each key that the reader has made, as the guide decides which may read /metrics."""
        keys = [file.read_text().strip() for file in self.folder.glob("*.key")]
        for headers in [{"Authorization": f"Bearer {key}"} for key in keys] or [{}]:
            url = f"http://127.0.0.1:{self.port}/metrics"
            if (reply := httpx.get(url, headers=headers, trust_env=False)).is_success:
                return float(re.search(r'config_reloads_total{result="ok"} (\S+)', reply.text)[1])
        return 0  # the reload came between two of the keys


def exchanges(block):
    """Each command of a console block, with the output that follows it."""
    return [part.split("\n", 1) for part in re.split(r"^\$ ", block, flags=re.M)[1:]]
