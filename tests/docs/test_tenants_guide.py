"""Follows docs/tenants.md from top to bottom, against the demo."""

import contextlib

import pytest

from tests.docs.reader import Reader, blocks, exchanges

pytestmark = pytest.mark.slow


def test_the_guide_works_as_written(tmp_path):
    reader = Reader(tmp_path)
    with contextlib.ExitStack() as running:
        for language, text in blocks("tenants.md"):
            if text.startswith("# gateway.yaml\n"):
                reader.save("gateway.yaml", text)
            elif language == "console":
                for command, shown in exchanges(text):
                    reader.run(command, shown)
            elif text.startswith("make run"):
                running.enter_context(reader.serving(text.strip()))
            elif language == "sh":
                reader.run(text.strip())
            else:
                assert language == "text", f"this test cannot follow the block:\n{text}"
