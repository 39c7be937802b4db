"""Follows docs/own-model.md from top to bottom, against a real Triton."""

import contextlib
import re

import pytest

from tests.docs.reader import Reader, blocks, exchanges
from tests.support.onnx_models import classifier

pytestmark = pytest.mark.slow

BLOCKS = blocks("own-model.md")
DOCTOR = """
CHECK            RESULT  FOUND
config           passed  valid, with no file
127.0.0.1:…      passed  Triton 2.51.0
model iris       passed  healthy: it passes its probe
model words      passed  healthy: it passes its probe
shared memory    passed  Triton opens the gateway's regions
merge iris       passed  not merged: its max_batch_size is below 2
merge words      passed  not merged: a Python model sees requests apart; …
batching iris    note    off, though every tensor has a free first axis
                         fix: …
"""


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
                pytest.fail(f"this test cannot follow the block:\n{text}")
    follow_the_prose(reader, *calls[1])


def follow_the_prose(reader, *call):
    """What the guide does not show: Triton's flags, all of doctor's rows, and two mistakes."""
    program = ".venv/bin/triton-gateway {} --model-repository models"
    with reader.serving(program.format("serve") + " --workers 2 -- --load-model=words"):
        reader.run(*call)
        reader.run("curl localhost:8080/models/iris", '{"error": …"code": "not_found"…')
        reader.run(call[0].replace("TEXT", "TXT"), r"…no input \"TXT\"; did you mean \"TEXT\"?…")
    reader.run(program.format("doctor"), DOCTOR)
    code = reader.folder / "models/words/1/model.py"
    code.write_text(code.read_text().replace("import numpy", "import nunpy"))
    reader.run(
        program.format("doctor"),
        '…Triton  failed  Triton exited with code 1 model "words" failed to load: …'
        "No module named 'nunpy' … The end of its log: …",
    )
