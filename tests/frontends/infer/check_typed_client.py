"""Clients from openapi-python-client, for real models. `make check-typed-client` runs this."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.frontends.infer.document import Document
from tests.support import repository as models
from tests.support.repository import ModelSource, both
from tests.support.servers import Gateway, Triton
from tests.tenants.teams import as_tenant, with_keys

TOOLS = Path(os.environ.get("GENERATOR", ".tools/generator")).absolute() / "bin"
ODD_MODEL = '1 <b>"""\'\\n {x} é/2'
ODD_TENSORS = ["input:0", "class", "a", "A", "1 <b>'\"{x}", "größe", "required"]

START = """
import io, sys
from client import AuthenticatedClient
from client.api.inference import infer
from client.models import *
from client.types import File

client = AuthenticatedClient(sys.argv[1], token="user-key")
"""
# For each model, a program that must pass the type check and then run.
RIGHT = {
    "scores": """
vector: list[float] = [0.5, 1.5]
reply = infer.sync(client=client, body=Request(inputs=Inputs(vector=vector, text="a")))
assert isinstance(reply, Reply) and reply.outputs.to_dict() == {"VECTOR": vector, "TEXT": ["a"]}

with_nan: list[float | NotFinite] = [1, NotFinite.NAN]
one = Inputs(vector=with_nan, text=Base64("/w=="), count=3)
reply = infer.sync(client=client, body=Request(inputs=one))
assert isinstance(reply, Reply) and reply.outputs.vector == with_nan
assert reply.outputs.text == [Base64("/w==")] and reply.outputs.count == [3]

batch = Batch(vector=[[1, 2], [3, 4], [5, 6]], text=["ab", "c", "d"])
reply = infer.sync(client=client, body=Request(inputs=batch, outputs=["TEXT"]), x_split_batch=True)
assert isinstance(reply, Reply) and reply.outputs.text == [["ab"], ["c"], ["d"]]

error = infer.sync(client=client, body=Request(inputs=batch))
assert isinstance(error, Error) and error.code == "invalid_request"
""",
    "1 <b>'s {file} é": """
for body in (Form(file=File(io.BytesIO(b"ab"), "a.bin")), File(io.BytesIO(b"ab"))):
    reply = infer.sync(client=client, body=body)
    assert isinstance(reply, Reply) and reply.outputs.file == [97, 98], reply
""",
    "counter": """
stream = infer.sync(client=client, body=Request(inputs=Inputs(count=2)))
assert isinstance(stream, Responses) and [r.outputs.n for r in stream.responses] == [[0], [1]]
""",
    "total": """
for start, total in ((True, 2), (False, 4)):
    step = Parameters(sequence_id=7, sequence_start=start)
    reply = infer.sync(client=client, body=Request(inputs=Inputs(x=2), parameters=step))
    assert isinstance(reply, Reply) and reply.outputs.total == [total]
""",
    ODD_MODEL: f"""
sent = {{name: [number] for number, name in enumerate({ODD_TENSORS!r})}}
reply = infer.sync(client=client, body=Request(inputs=Inputs.from_dict(sent)), model={ODD_MODEL!r})
assert isinstance(reply, Reply) and reply.outputs.to_dict() == sent, reply
assert reply.outputs.class_ == [1]
""",
}
# Lines for the client of `scores`, each with the error that mypy must find in it.
WRONG = {
    'Inputs(vector=["a", "b"], text="a")': "list-item|arg-type",
    "Inputs(vector=[1.0, 2.0], text=1)": "arg-type",
    'Inputs(vector=[1.0, 2.0], text="a", count=0.5)': "arg-type",
    'Inputs(vector=[[1.0, 2.0]], text="a")': "list-item|arg-type",
    'Inputs(text="a")': "call-arg",
    'Inputs(vector=[1.0, 2.0], text="a", other=1)': "call-arg",
    'Request(inputs=Inputs([1.0, 2.0], "a"), outputs=["OTHER"])': "list-item",
    "Outputs().other": "attr-defined",
    "text: str = Outputs().count": "assignment",
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    scores = both("VECTOR", "FP32", [2]) + both("TEXT", "BYTES", [1])
    scores += both("COUNT", "UINT8", [1], "optional: true") + "max_batch_size: 2"
    odd = "".join(both(name.replace('"', '\\"'), "INT32", [1]) for name in ODD_TENSORS)
    sources = {
        "scores": ModelSource("echo", scores),
        "file": ModelSource("echo", both("FILE", "UINT8", [-1])),
        "counter": models.counter(with_input=True),
        "total": models.total(),
        "odd": ModelSource("echo", odd),
    }
    folder = tmp_path_factory.mktemp("gateway")
    aliases = {ODD_MODEL: "odd", "1 <b>'s {file} é": "file"}
    aliases["mixed"] = [{"model": name, "weight": 1} for name in sources]
    with (
        Triton(tmp_path_factory.mktemp("triton"), sources) as triton,
        Gateway(folder, triton, aliases=aliases, tenants=with_keys(folder, user={})) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("mypy")


def run(folder, tool, *arguments, status=0):
    env = {"PATH": f"{TOOLS}:{os.environ['PATH']}", "NO_PROXY": "*"}
    command = [TOOLS / tool, *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def generate(gateway, model, folder):
    document = Document(gateway, model, as_tenant("user"))
    (folder / "openapi.json").write_text(json.dumps(document.whole))
    run(folder, "openapi-spec-validator", "openapi.json")
    options = "--path=openapi.json", "--output-path=client", "--meta=none", "--fail-on-warning"
    run(folder, "openapi-python-client", "generate", *options)


def type_check(folder, cache, program, status=0):
    """As for an installed package, mypy uses the client's types and does not check its code."""
    (folder / "app.py").write_text(START + program)
    options = "--strict", "--follow-imports=silent", f"--cache-dir={cache}"
    return run(folder, "mypy", *options, "app.py", status=status)


@pytest.mark.parametrize("model", RIGHT)
def test_a_right_call_passes_the_type_check_and_is_answered(gateway, tmp_path, cache, model):
    generate(gateway, model, tmp_path)
    type_check(tmp_path, cache, RIGHT[model])
    run(tmp_path, "python", "app.py", gateway.url)


def test_each_wrong_call_fails_the_type_check(gateway, tmp_path, cache):
    generate(gateway, "scores", tmp_path)
    report = type_check(tmp_path, cache, "\n".join(WRONG), status=1)
    for number, (line, code) in enumerate(WRONG.items(), START.count("\n") + 1):
        assert re.search(rf"^app.py:{number}: error: .*\[({code})\]$", report, re.M), line + report


def test_an_alias_whose_targets_differ_has_a_class_for_each(gateway, tmp_path, cache):
    generate(gateway, "mixed", tmp_path)
    type_check(tmp_path, cache, 'Request(inputs=Inputs([1.0], "a")), Request(inputs=Inputs2([1]))')
