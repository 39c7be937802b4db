"""Follows the guides to rolling out and to loading on demand, against a real Triton."""

import contextlib
import re

import pytest

from tests.docs.reader import Reader, blocks, exchanges

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("page", ["rollout.md", "loading.md"])
def test_the_guide_works_as_written(page, tmp_path):
    reader = Reader(tmp_path)
    with contextlib.ExitStack() as running:
        for language, text in blocks(page):
            if path := re.match(r"# (\S+)\n", text):
                reader.save(path[1], text)
            elif language == "console":
                for command, shown in exchanges(text):
                    reader.run(command, shown)
            elif text.startswith("make run"):
                running.enter_context(reader.serving(text.strip()))
            else:
                assert language == "sh", f"this test cannot follow the block:\n{text}"
                for command in text.splitlines():
                    reader.run(command)
