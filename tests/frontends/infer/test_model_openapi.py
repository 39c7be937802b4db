"""GET /models/NAME/openapi.json says what POST /infer does."""

import io
import itertools
import math
from urllib.parse import urljoin

import numpy as np
import pytest

from gateway.tensors.values import INTEGER_RANGES, OVERFLOW
from tests.frontends.infer.document import Document
from tests.support import repository as models
from tests.support.client import assert_error, events
from tests.support.repository import ModelSource, both
from tests.support.servers import FEW_THREADS, Gateway, Triton
from tests.tenants.teams import as_tenant, with_keys

pytestmark = pytest.mark.slow

DIMS = [[1], [2], [-1], [1, 1], [1, -1], [-1, 2], [2, 3]]
SHAPED = "".join(both(str(dims), "INT32", dims, "optional: true") for dims in DIMS)
ODD = "<b>a</b> [x](y) \"'\\ {z} é/1"
VERSIONS = "version_policy { all {} }"


@pytest.fixture(scope="module")
def own_triton(tmp_path_factory):
    sources = {
        "flat": ModelSource("echo", SHAPED),
        "rows": ModelSource("echo", "max_batch_size: 2\n" + SHAPED),
        "numbers": ModelSource("echo", both("X", "INT8", [2]) + VERSIONS),
        "words": ModelSource("echo", both("X", "BYTES", [-1]) + both("id", "BYTES", [1])),
        "pieces": ModelSource("echo", "max_batch_size: 2\n" + both("X", "INT8", [1])),
        "whole": ModelSource("echo", "max_batch_size: 2\n" + both("X", "INT8", [1])),
        "cold": ModelSource("echo", both("COLD", "BOOL", [1])),
        "unused": ModelSource("echo", both("UNUSED", "BOOL", [1])),
    }
    flags = FEW_THREADS, "--model-control-mode=explicit"
    triton = Triton(tmp_path_factory.mktemp("triton"), sources, *flags)
    models.write_model(triton.repository, "numbers", sources["numbers"], version=2)
    with triton:
        yield triton


@pytest.fixture(scope="module")
def site(own_triton, tmp_path_factory):
    """It loads each model on demand."""
    folder = tmp_path_factory.mktemp("site")
    aliases = {
        ODD: "numbers",
        "org/name": "numbers",
        "first": {"model": "numbers", "version": 1},
        "mixed": [{"model": "numbers", "weight": 2}, {"model": "words", "weight": 1}],
        "half_cold": [{"model": "numbers", "weight": 2}, {"model": "unused", "weight": 1}],
    }
    settings = {
        "tenants": with_keys(folder, user={}, narrow={"models": ["first"]}),
        "models": {"pieces": {"split": True}, "whole": {"split": False}},
        "loading": {"on_demand": True},
    }
    with Gateway(folder, own_triton, aliases=aliases, **settings) as server:
        server.http.headers.update(as_tenant("user"))
        yield server


def values_at_the_limits(datatype):
    if datatype in INTEGER_RANGES:
        low, high = INTEGER_RANGES[datatype]
        return [low - 1, low, high, high + 1]
    limit = OVERFLOW.get(datatype, math.inf)
    near = [math.nextafter(limit, 0), *[limit] * math.isfinite(limit)]
    return [sign * value for value in near for sign in (1, -1)]


@pytest.mark.parametrize("datatype", models.DATATYPES)
def test_values(gateway, datatype):
    document = Document(gateway, "echo")
    values = [1, 3.0, 0.5, True, None, "a", "1", "NaN", "-Infinity", "nan", {"b64": "/w=="}]
    values += [{"b64": 1}, {"b64": 1, "a": 2}, {}, *values_at_the_limits(datatype)]
    verdicts = {document.agreed_verdict({"inputs": {datatype: [[value]]}}) for value in values}
    assert verdicts == {True, False}


@pytest.mark.parametrize("dims", DIMS, ids=str)
@pytest.mark.parametrize("model", ["flat", "rows"])
def test_shapes(site, model, dims):
    document = Document(site, model)
    shapes = [shape for rank in range(4) for shape in itertools.product((1, 2, 3), repeat=rank)]
    values = [[], *(np.ones(shape, int).tolist() for shape in shapes)]
    verdicts = {document.agreed_verdict({"inputs": {str(dims): value}}) for value in values}
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("model", "body", "valid"),
    [
        ("batch", {"inputs": {"TEXT": "a", "VECTOR": [1]}}, True),
        ("batch", {"inputs": {"TEXT": ["a"], "VECTOR": [[1, "Infinity"]]}}, True),
        ("batch", {"inputs": {"TEXT": "a", "VECTOR": [[1]]}}, False),
        ("batch", {"inputs": {"TEXTS": "a"}}, False),
        ("reshaped", {"inputs": {"X": [1, 2]}}, True),
        ("file", {"inputs": {"FILE": {"b64": "AAE="}}}, True),
        ("file", {"inputs": {"FILE": "AAE="}}, False),
        ("signs", {}, False),
        ("signs", {"inputs": {}}, False),
        ("signs", {"inputs": {"X": [1]}, "outputs": ["REST"], "model": "signs"}, True),
        ("signs", {"inputs": {"X": [1]}, "outputs": ["X"]}, False),
        ("signs", {"inputs": {"X": [1]}, "model": "echo"}, False),
        ("parameters", {}, True),
        ("parameters", {"version": 1, "id": "a", "timeout_ms": 60_000.5}, True),
        ("parameters", dict.fromkeys(["inputs", "version", "outputs", "parameters", "id"]), True),
        ("parameters", {"parameters": {"a": 1, "b": "c", "d": True}}, True),
        ("parameters", {"parameters": {"a": [1]}}, False),
        ("parameters", {"timeout_ms": 0}, False),
        ("parameters", {"id": "a" * 1025}, False),
        ("parameters", {"other": 1}, False),
        ("counter", {"parameters": {"count": 0}}, True),
        ("counter_in", {"inputs": {"COUNT": 2}}, True),
        ("total", {"inputs": {"X": 1}}, False),
    ],
)
def test_fields(gateway, model, body, valid):
    assert Document(gateway, model).agreed_verdict(body) is valid


def test_a_reply_of_another_type_or_length_is_not_valid(gateway):
    outputs = Document(gateway, "batch").validator({"$ref": "#/components/schemas/Outputs"})
    assert outputs.is_valid({"GRID": [[1, 2, 3]] * 2, "TEXT": [[{"b64": "/w=="}]]})
    for wrong in {"GRID": [[1, 2]] * 2}, {"TEXT": [1]}, {"VECTOR": ["a"]}, {"OTHER": [1]}:
        assert not outputs.is_valid(wrong)


def test_a_step_of_a_sequence(gateway):
    document = Document(gateway, "total")

    def step(sequence, x=1):
        parameters = {"sequence_id": sequence, "sequence_start": True, "sequence_end": True}
        return document.agreed_verdict({"inputs": {"X": x}, "parameters": parameters})

    assert step(2**64 - 1) and step("a" * 128) and step(7, [1])
    assert not any(map(step, [0, -1, 2**64, "", "a" * 129, 1.5]))
    assert not step(7, [1, 2])
    assert not document.agreed_verdict({"inputs": {"X": 1}, "parameters": {}})


def test_a_stream_and_a_models_error(gateway):
    document = Document(gateway, "counter")
    body = {"parameters": {"count": 3, "fail_at": 2}}
    sent = list(events(document.send({"Accept": "text/event-stream"}, json=body).iter_lines()))
    assert [name for name, _ in sent] == [None, None, "error"]
    for name, data in sent:
        document.validator(document.schemas["Error" if name else "Reply"]).validate(data)
    assert document.call(body).status_code == 502


def test_files(gateway, site):
    np.save(array := io.BytesIO(), np.array([1, 2], np.int8))
    for server, model, parts, valid in [
        (gateway, "file", {"FILE": b"ab"}, True),
        (site, "numbers", {"X": array.getvalue(), "outputs": (None, '["X"]')}, True),
        (site, "numbers", {"X": (None, "[1, 2]"), "Y": b"ab"}, False),
        (site, "words", {"X": b"\xff", "id": b"a"}, True),
        (site, "words", {"X": b"a"}, False),
    ]:
        document = Document(server, model)
        assert document.allows(dict.fromkeys(parts, ""), "multipart/form-data") is valid
        assert document.send(files=parts).is_success is valid
    for server, model, valid in (gateway, "file", True), (site, "words", False):
        document, kind = Document(server, model), "application/octet-stream"
        assert (kind in document.operation["requestBody"]["content"]) is valid
        assert document.send({"Content-Type": kind}, content=b"ab").is_success is valid


@pytest.mark.parametrize(
    ("model", "name", "split", "header_helps"),
    [("pieces", "X", True, False), ("whole", "X", False, False), ("rows", "[1]", False, True)],
)
def test_a_batch_above_the_models_size(site, model, name, split, header_helps):
    document, body = Document(site, model), {"inputs": {name: [1, 2, 3]}}
    assert document.agreed_verdict(body) is split
    assert ("X-Split-Batch" in document.parameters) is header_helps
    assert document.send({"X-Split-Batch": "true"}, json=body).is_success is (split or header_helps)


def test_versions(site):
    body = {"inputs": {"X": [1, 2]}}
    for name, query, version in (
        ("numbers", {}, "2"),
        ("numbers", {"version": "01"}, "1"),
        ("first", {}, "1"),
    ):
        document = Document(site, name, **query)
        assert document.whole["info"]["version"] == document.call(body).json()["version"] == version
    for version in "3", "x":
        reply = site.http.get("/models/numbers/openapi.json", params={"version": version})
        assert_error(reply, 404, "not_found")
    assert_error(site.http.get("/models/numbers/openapi.json?version=%00"), 400, "invalid_request")
    assert_error(site.http.get("/models/%00%ff/openapi.json"), 404, "not_found")


def test_an_alias_whose_targets_differ(site):
    bodies = {"numbers": {"X": [1, 2]}, "words": {"X": ["a"], "id": "b"}}
    for model, inputs in bodies.items():
        assert site.infer(model, inputs).is_success
    document = Document(site, "mixed")
    assert "differ" in document.whole["info"]["description"]
    assert not Document(site, "first").whole["info"]["description"]
    for inputs in bodies.values():
        assert document.allows({"inputs": inputs})
        replies = [
            document.send({"X-Routing-Key": str(n)}, json={"inputs": inputs}) for n in range(20)
        ]
        assert {reply.status_code for reply in replies} == {200, 400}
    assert not document.allows({"inputs": {"X": [True]}})


def test_it_loads_the_model_but_not_an_aliass_other_targets(site, own_triton):
    def is_loaded(model):
        return own_triton.request("GET", f"/v2/models/{model}/ready").is_success

    assert not is_loaded("cold")
    assert Document(site, "cold").schemas["Inputs"]["required"] == ["COLD"]
    assert "not loaded" in Document(site, "half_cold").whole["info"]["description"]
    assert is_loaded("cold") and not is_loaded("unused")


def test_the_key(gateway, site):
    assert "security" not in Document(gateway, "echo").operation
    document = Document(site, "first", as_tenant("narrow"))
    assert document.operation["security"] == [{"bearer": []}]
    assert document.send(as_tenant("wrong"), json={}).status_code == 401
    assert "numbers" not in str(document.whole)
    reply = site.http.get("/models/numbers/openapi.json", headers=as_tenant("narrow"))
    assert_error(reply, 404, "not_found")


def test_an_odd_name_stays_out_of_what_tools_render(site):
    def descriptions(node):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(value, dict | list):
                yield from descriptions(value)
            elif key == "description":
                yield value

    document = Document(site, ODD)
    assert document.call({"model": ODD, "inputs": {"X": [1, 2]}}).is_success
    assert "<b>" not in "".join(descriptions(document.whole))


@pytest.mark.parametrize(
    "path",
    [
        "first/openapi.json",
        "first/openapi.json/",
        "org/name/openapi.json",
        "org%2Fname/openapi.json",
    ],
)
def test_the_servers_address_holds_behind_a_prefix(site, path):
    [server] = site.http.get(f"/models/{path}").json()["servers"]
    assert urljoin(f"http://proxy/prefix/models/{path}", server["url"]) == "http://proxy/prefix/"
