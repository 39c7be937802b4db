"""Follows docs/replay.md from top to bottom, against a real Triton."""

import contextlib
import re
import subprocess

import pytest

from tests.capture.rig import ids
from tests.docs.reader import Reader, blocks, exchanges
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow


def test_the_guide_works_as_written(tmp_path):
    reader, sent = Reader(tmp_path), 0
    with contextlib.ExitStack() as running:
        for language, text in blocks("replay.md"):
            if name := re.match(r"# (\S+)\n", text):
                reader.save(name[1], text)
            elif language == "sh":
                running.enter_context(reader.serving(text.strip()))
            else:
                assert language == "console", f"this test cannot follow the block:\n{text}"
                for command, shown in exchanges(text):
                    follow(reader, command, shown)
                    sent += command.startswith("curl")
                    wait_for(lambda sent=sent: len(ids(tmp_path / "capture")) == sent)


def follow(reader, command, shown):
    shell = reader.shell(command + " --url localhost:8080" * (" replay " in command))
    done = subprocess.run(shell.command, env=shell.env, capture_output=True, text=True, timeout=90)
    pattern = ".*".join(map(re.escape, shown.strip().split("…")))
    assert re.fullmatch(pattern, done.stdout.strip()), done.stdout + done.stderr
    assert done.returncode == ("Failed with" in shown)
