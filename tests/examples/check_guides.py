"""Follows the guides on search and chat from top to bottom.

The `python` blocks of a guide run as one program, and a `text` block is what the one before it
prints. A `console` block holds commands with their output. `…` stands for any text. A `yaml`
block must quote the examples' own config file.
"""

import contextlib
import io
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def assert_shown(printed, shown):
    pattern = ".*".join(map(re.escape, " ".join(shown.split()).split("…")))
    assert re.fullmatch(pattern, " ".join(printed.split())), printed


@pytest.mark.parametrize("guide", ["search", "chat"])
def test_the_guide_works_as_written(url, guide):
    page = (ROOT / f"docs/{guide}.md").read_text()
    page = page.replace("localhost:8080", url.removeprefix("http://"))
    names, printed = {}, io.StringIO()
    blocks = re.findall(r"^```(\w+)\n(.*?)^```$", page, re.M | re.S)
    assert blocks
    for language, text in blocks:
        if language == "python":
            with contextlib.redirect_stdout(printed := io.StringIO()):
                exec(text, names)
        elif language == "text":
            assert_shown(printed.getvalue(), text)
        elif language == "console":
            for part in re.split(r"^\$ ", text, flags=re.M)[1:]:
                command, shown = part.split("\n", 1)
                assert_shown(subprocess.check_output(command, shell=True, text=True), shown)
        elif language == "yaml":
            assert text.removeprefix("models:\n") in (ROOT / "examples/gateway.yaml").read_text()
        elif text.startswith("pip install "):
            assert all(map(version, text.split()[2:]))
        else:
            assert text == "make run-examples\n", "the fixture `url` runs only this command"
