"""Follows docs/score.md from top to bottom, against a real Triton."""

import contextlib
import re
import subprocess

import pytest

from gateway.health.samples import FILES
from tests.docs.reader import Reader, blocks, exchanges

pytestmark = pytest.mark.slow


def test_the_guide_works_as_written(tmp_path):
    reader = Reader(tmp_path)
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.jpg").write_bytes(FILES["jpeg"])
    with contextlib.ExitStack() as running:
        for language, text in blocks("score.md"):
            if name := re.match(r"# (\S+)\n", text):
                reader.save(name[1], text[name.end() :])
            elif language == "sh":
                running.enter_context(reader.serving(text.strip()))
            else:
                assert language == "console", f"this test cannot follow the block:\n{text}"
                for command, shown in exchanges(text):
                    follow(reader, command, shown)


def follow(reader, command, shown):
    shell = reader.shell(command + " --url localhost:8080" * (" batch " in command))
    done = subprocess.run(shell.command, env=shell.env, capture_output=True, text=True, timeout=90)
    pattern = ".*".join(map(re.escape, shown.split("…")))
    assert re.fullmatch(pattern, done.stdout), done.stdout + done.stderr
    assert done.returncode == ("first to fail" in shown)
