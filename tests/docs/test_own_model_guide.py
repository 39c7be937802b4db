"""Follows docs/own-model.md from top to bottom, against a real Triton."""

import contextlib
import re

import pytest

from tests.docs.reader import Reader, blocks, exchanges
from tests.support.onnx_models import classifier

pytestmark = pytest.mark.slow

BLOCKS = blocks("own-model.md")


def test_the_guide_works_as_written(tmp_path):
    reader = Reader(tmp_path)
    (tmp_path / "model.onnx").write_bytes(classifier().SerializeToString())
    calls = [exchanges(text)[0] for _, text in BLOCKS if text.startswith("$ curl")]
    with contextlib.ExitStack() as running:
        for language, text in BLOCKS:
            if path := re.match(r"# (models/\S+)\n", text):
                (tmp_path / path[1]).write_text(text)
            elif language == "console":
                for command, shown in exchanges(text):
                    reader.run(command, shown)
            elif language == "sh":
                (command,) = text.splitlines()
                running.close()
                if re.match(r"make run |\S*triton-gateway serve ", command):
                    running.enter_context(reader.serving(command))
                    reader.run(*calls[(tmp_path / "models/words").exists()])
                elif "pip install" not in command:  # that needs the network
                    reader.run(command)
            else:
                assert language == "text", f"this test cannot follow the block:\n{text}"
