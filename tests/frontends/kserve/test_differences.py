"""Holds the list of differences in docs/kserve.md true.

To add a difference, add a row there, and here a test whose `@difference` is the row's first cell.
The test shows what both ports do, so it also fails once they agree.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.newer_triton.front_ends import NEWER_FRONT_ENDS
from tests.server.test_http_as_spoken import ONLY_ON_TRITON, Caller, post
from tests.support.client import assert_error, binary_request, events
from tests.support.instrumented import Instrumented
from tests.support.ports import Ports, entry, meaning, seen
from tests.support.repository import ECHO, both, counter, ensemble, puppet, tensor, witness
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

DOC = Path(__file__).parents[3] / "docs/kserve.md"
CHECKED = []


def difference(case):
    def register(test):
        CHECKED.append(case)
        return test

    return register


def test_the_doc_and_the_checks_list_the_same_differences():
    section = DOC.read_text().split("\n## What is different\n")[1].split("\n## ")[0]
    cases = []
    for table in section.split("\n### ")[1:]:
        lines = [line.strip("| ") for line in table.splitlines() if line.startswith("| ")]
        header, *rows = (line.split(" | ") for line in lines)
        incomplete = [row for row in rows if len(row) != len(header) or not all(row)]
        assert header[-1].startswith("Why") and not incomplete, "each needs its reason"
        cases += [row[0] for row in rows]
    assert sorted(cases) == sorted(CHECKED)


def over(model, given="X", taken="X"):
    config = tensor("input", "A", "INT32", [-1]) + tensor("output", "B", "INT32", [-1])
    return ensemble(config, (model, {given: "A"}, {taken: "B"}))


MODELS = {
    "echo": ECHO,
    "witness": witness(
        both("X", "INT32", [-1])
        + both("model_name", "BYTES", [1], "optional: true")
        + 'optimization { cuda { graph_spec { input { key: "X" value { dim: [2] } } } } }'
    ),
    "puppet": puppet(),
    "mortal": puppet(),  # one test kills it, and the gateway is not ready from then on
    "batching": puppet(
        "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 300000 }"
    ),
    "counter": counter(),
    "a%20b": over("witness"),
    "nested": over("a%20b", "A", "B"),
}
FLAGS = ["--http-header-forward-pattern=x-mine"]
FLAGS += [] if NEWER_FRONT_ENDS else ["--http-restricted-api=model-repository:key=1"]
SETTINGS = {"heartbeat_ms": 20, "limits": {"max_body_bytes": 2**20, "max_queued_requests": 4}}
X = entry("X", "INT32", [1])
FLOAT = entry("X", "FP32", [1])


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    with (
        Triton(tmp_path_factory.mktemp("triton"), MODELS, *FLAGS) as triton,
        Gateway(tmp_path_factory.mktemp("gateway"), triton, **SETTINGS) as gateway,
    ):
        yield Ports(gateway, triton)


def echo(ports, datatype, data, shape=None, **fields):
    return ports.infer("echo", entry(datatype, datatype, data, shape), **fields)


def echo_text(ports, datatype, data):
    """For one value that `json` would not write."""
    body = json.dumps({"inputs": [entry(datatype, datatype, ["?"], [1, 1])]}).encode()
    return ports.ask("POST", "/v2/models/echo/infer", content=body.replace(b'"?"', data))


def generate(ports, model, route="generate", **body):
    return ports.ask("POST", f"/v2/models/{model}/{route}", json=body)


def values(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"][0]["data"]


def statuses(replies):
    return [reply.status_code for reply in replies]


def only_we_refuse(replies, phrase, status=400):
    """Returns Triton's reply."""
    assert statuses(replies) == [status, 200], [reply.text for reply in replies]
    assert phrase in replies[0].json()["error"]
    return replies[1]


def only_triton_refuses(replies):
    """Returns the gateway's reply."""
    assert replies[0].status_code == 200 and replies[1].is_error, [r.text for r in replies]
    return replies[0]


# Requests that only Triton accepts


@difference("A number does not fit its datatype")
def test_overflow(ports):
    assert values(only_we_refuse(echo(ports, "UINT8", [[300]]), "does not fit")) == [44]
    assert values(only_we_refuse(echo(ports, "FP32", [[1e39]]), "does not fit")) == [np.inf]


@difference("`data` is ragged, or does not match `shape`")
def test_nesting(ports):
    only_we_refuse(echo(ports, "INT32", [[1], [2, 3, 4]], [2, 2]), "ragged")
    only_we_refuse(echo(ports, "INT32", [[1, 2], [3, 4], [5, 6]], [2, 3]), "nested as")
    only_we_refuse(echo(ports, "INT32", [1], [1, 0]), "needs 0 values")


@difference("A binary BOOL byte is above 1")
def test_bool_bytes(ports):
    request = binary_request({"BOOL": ("BOOL", (1, 1), b"\2")})
    only_we_refuse(ports.ask("POST", "/v2/models/echo/infer", **request), "0 or 1")


@difference("A field is misspelt, such as `ouputs`")
def test_typos(ports):
    only_we_refuse(ports.infer("witness", X, ouputs=[]), 'did you mean "outputs"')


@difference("A key has two values")
def test_repeated_keys(ports):
    body = json.dumps({"inputs": [X], "id": "a", "?": "b"}).replace("?", "id")
    only_we_refuse(ports.ask("POST", "/v2/models/witness/infer", content=body), "twice")
    only_we_refuse(generate(ports, "witness", X=1, a=1, parameters={"a": 2}), "keep one")


@difference("The JSON holds `Inf`, `-NaN` or invalid Unicode")
def test_invalid_json(ports):
    only_we_refuse(echo_text(ports, "FP32", b"Inf"), "not valid JSON")
    only_we_refuse(echo_text(ports, "FP32", b"-NaN"), "not valid JSON")
    only_we_refuse(echo_text(ports, "BYTES", b'"\xff"'), "not UTF-8")
    only_we_refuse(echo_text(ports, "BYTES", rb'"\udc00"'), "surrogate")


@difference("A parameter or `id` holds a NUL, or an integer beyond int64")
def test_parameters_that_would_change(ports):
    for value, phrase, arrives in (("a\0b", "NUL", "a"), (2**63 + 1, "outside", 2.0**63)):
        theirs = only_we_refuse(ports.infer("witness", X, parameters={"a": value}), phrase)
        assert seen(theirs.json())["parameters"] == {"a": arrives}
    assert only_we_refuse(ports.infer("witness", X, id="a\0b"), "NUL").json()["id"] == "a"


@difference("A request is very large")
def test_limits(ports):
    request = binary_request({"UINT8": ("UINT8", (1, 2**20), bytes(2**20))})
    only_we_refuse(ports.ask("POST", "/v2/models/echo/infer", **request), "max_body_bytes", 413)
    parameters = dict.fromkeys(map(str, range(257)), 1)
    only_we_refuse(ports.infer("witness", X, parameters=parameters), "more than 256", 413)
    only_we_refuse(ports.infer("witness", X, id="a" * 1025), "longer than 1024")
    only_we_refuse(echo(ports, "INT32", [], [2**16 + 1, 0]), "very large lengths")


@difference("A request is slow, or there are too many")
def test_deadlines_and_overload(ports):
    def post(server, **options):
        return ports.gateway.http.post(f"{server.url}/v2/models/puppet/infer", **options)

    body, control = {"inputs": [FLOAT]}, ports.triton.control("puppet")
    control.set("hang")
    with ThreadPoolExecutor(32) as pool:
        try:
            hurried = {"json": body, "headers": {"X-Timeout-Ms": "100"}}
            theirs = [pool.submit(post, ports.triton, **hurried) for _ in range(16)]
            assert_error(post(ports.gateway, **hurried), 504, "deadline_exceeded")
            ours = [pool.submit(post, ports.gateway, json=body) for _ in range(16)]
            wait_for(lambda: any(f.done() and f.result().status_code == 429 for f in ours))
        finally:
            control.clear("hang")
    assert {future.result().status_code for future in theirs} == {200}


# Requests that only the gateway accepts


@difference("FP16 or BF16 is sent, or wanted, as JSON")
def test_half_floats(ports):
    for datatype in ("FP16", "BF16"):
        assert values(only_triton_refuses(echo(ports, datatype, [[0.5]]))) == [0.5]


@difference("A field is `null`, `inputs` is missing, or `data` is a bare value")
def test_loose_fields(ports):
    only_triton_refuses(ports.infer("witness", X, id=None, outputs=None, parameters=None))
    only_triton_refuses(ports.ask("POST", "/v2/models/echo/infer", json={}))
    assert values(only_triton_refuses(echo(ports, "INT32", 7, [1, 1]))) == [7]


@difference("A model's name is percent-encoded")
def test_encoded_names(ports):
    assert statuses(ports.ask("GET", "/v2/models/a%2520b")) == [200, 404]
    assert statuses(ports.ask("GET", "/v2/models/a%20b")) == [404, 200]


@difference("A URL ends in a slash, or a health route gets `HEAD`")
def test_slashes_and_head(ports):
    assert statuses(ports.ask("GET", "/v2/models/echo/")) == [200, 404]
    close = {"Connection": "close"}  # Triton sends a body, which would spoil the next reply
    assert statuses(ports.ask("HEAD", "/v2/health/live", headers=close)) == [200, 405]


@difference("Triton has `--http-restricted-api`")
@pytest.mark.skipif(NEWER_FRONT_ENDS, reason="only Triton's binary has that option")
def test_restricted_apis(ports):
    assert statuses(ports.ask("POST", "/v2/repository/index")) == [200, 403]


# Requests that crash Triton, and so are not sent to its port


@difference("`classification` is asked of a BYTES output")
def test_ranking_strings(ports):
    outputs = [{"name": "SEEN", "parameters": {"classification": 1}}]
    body = {"inputs": [X], "outputs": outputs}
    reply = ports.gateway.http.post("/v2/models/witness/infer", json=body)
    assert_error(reply, 400, "invalid_request", "only numbers can be ranked")


@difference("`classification` is asked of an empty output")
def test_ranking_nothing(ports):
    outputs = [{"name": "X", "parameters": {"classification": 1}}]
    body = {"inputs": [entry("X", "INT32", [])], "outputs": outputs}
    assert values(ports.gateway.http.post("/v2/models/witness/infer", json=body)) == []


@difference("A string `sequence_id` goes to a nested ensemble")
def test_string_ids_in_nested_ensembles(ports):
    ports.same("nested", X | {"name": "A"}, parameters={"sequence_id": 1})
    body = {"inputs": [X | {"name": "A"}], "parameters": {"sequence_id": "a"}}
    for reply in (
        ports.gateway.http.post("/v2/models/nested/infer", json=body),
        ports.gateway.infer("nested", {"A": [1]}, parameters={"sequence_id": ""}),
    ):
        assert_error(reply, 400, "invalid_request", "use a whole number")


# Replies


@difference("A JSON reply holds NaN or infinity")
def test_not_finite(ports):
    ours, theirs = echo_text(ports, "FP32", b"-Infinity")
    assert (values(ours), values(theirs)) == (["-Infinity"], [-np.inf])


@difference("A JSON reply holds bytes that are not UTF-8")
def test_bytes(ports):
    request = binary_request(
        {"BYTES": ("BYTES", (1, 1), b"\1\0\0\0\xff")}, parameters={"binary_data_output": False}
    )
    ours, theirs = ports.served("POST", "/v2/models/echo/infer", **request)
    assert values(ours) == [{"b64": "/w=="}] and b'["\xff"]' in theirs.content
    assert values(only_triton_refuses(echo(ports, "BYTES", values(ours), [1, 1]))) == values(ours)


@difference("A JSON reply holds the FP32 value 0.1")
def test_digits(ports):
    assert list(map(values, echo(ports, "FP32", [[0.1]]))) == [[0.1], [0.10000000149011612]]


@difference("`binary_data_output` is true, and a listed output has no `binary_data`")
def test_binary_by_default(ports):
    fields = {"parameters": {"binary_data_output": True}, "outputs": [{"name": "X"}]}
    ours, theirs = ports.infer("witness", X, **fields)
    assert meaning(ours)["outputs"][0]["binary"] == b"\1\0\0\0" and values(theirs) == [1]


@difference("A reply hardly shrinks under gzip")
def test_compression(ports):
    noise = np.random.default_rng(0).bytes(100_000)
    request = binary_request({"UINT8": ("UINT8", [1, len(noise)], noise)})
    request["headers"]["Accept-Encoding"] = "gzip"
    replies = ports.served("POST", "/v2/models/echo/infer", **request)
    assert [reply.headers.get("content-encoding") for reply in replies] == [None, "gzip"]


@difference("Every binary output is empty")
def test_empty_binary(ports):
    replies = echo(ports, "INT32", [[]], parameters={"binary_data_output": True})
    assert ["Inference-Header-Content-Length" in r.headers for r in replies] == [True, False]


@difference("A request fails")
def test_errors(ports):
    ours, theirs = echo(ports, "INT32", [["a"]])
    assert statuses([ours, theirs]) == [400, 500]
    assert (list(ours.json()), list(theirs.json())) == (["error", "code", "request_id"], ["error"])
    assert statuses(ports.infer("counter")) == [400, 501]


@difference("A batch of independent rows is above `max_batch_size`")
def test_split(ports):
    rows = {"inputs": [entry("X", "FP32", [[1], [2], [3]])]}
    ours, theirs = ports.ask(
        "POST", "/v2/models/batching/infer", json=rows, headers={"X-Split-Batch": "true"}
    )
    assert (ours.status_code, theirs.status_code) == (200, 400)


@difference("A batch of several callers fails")
def test_shared_error(ports):
    path, row = "/v2/models/batching/infer", {"inputs": [entry("X", "FP32", [[1]])]}

    def beside_a_bad_one(request):
        with ThreadPoolExecutor() as pool:
            bad = row | {"parameters": {"fail": "card"}}
            pool.submit(ports.triton.request, "POST", path, json=bad)
            response = request("POST", path, json=row)
        return response.is_error and response.text

    assert "card" in wait_for(lambda: beside_a_bad_one(ports.triton.request))

    def served_on_a_second_run():
        assert not beside_a_bad_one(ports.gateway.http.request)
        return ports.gateway.metric("retries_total", model="batching", reason="shared_batch")

    wait_for(served_on_a_second_run)


@difference("A model raises an exception")
def test_exceptions(ports):
    ours, theirs = ports.infer("puppet", FLOAT, parameters={"fail": "oh no"})
    assert_error(ours, 502, "model_error", "oh no")
    assert theirs.status_code == 500 and "model.py" in theirs.text and "model.py" not in ours.text


@difference("A request has no `id`")
def test_request_ids(ports):
    control = ports.triton.control("puppet")
    ours, _ = ports.infer("puppet", FLOAT)
    assert "id" not in ours.json()
    assert {ours.headers["x-request-id"], ""} <= set(control.lines())


@difference("Triton has `--http-header-forward-pattern`")
def test_headers(ports):
    options = {"json": {"inputs": [X]}, "headers": {"X-Mine": "1"}}
    replies = ports.served("POST", "/v2/models/witness/infer", **options)
    assert [seen(reply.json())["parameters"] for reply in replies] == [{}, {"X-Mine": "1"}]


# generate


@difference("The body has `priority`, `timeout`, `sequence_*` or `triton_*`")
def test_generate_parameters(ports):
    replies = generate(ports, "witness", X=1, timeout=10**9)
    ours, theirs = (json.loads(reply.json()["SEEN"]) for reply in replies)
    assert (ours["timeout"], ours["parameters"]) == (10**9, {})
    assert (theirs["timeout"], theirs["parameters"]) == (0, {"timeout": 10**9})
    only_we_refuse(generate(ports, "witness", X=1, priority="high"), "priority")
    only_we_refuse(generate(ports, "witness", X=1, triton_mine=1), "reserved")


@difference("An output is named `id`, `model_name` or `model_version`")
def test_generate_names(ports):
    replies = generate(ports, "witness", X=1, model_name="mine")
    assert [reply.json()["model_name"] for reply in replies] == ["mine", "witness"]


@difference("`generate` gets no response, or several")
def test_generate_counts(ports):
    for count in (0, 2):
        theirs = only_we_refuse(generate(ports, "counter", count=count), "exactly 1", 502)
        assert "exactly 1" in theirs.json()["error"]


@difference("`generate_stream` fails before its first response")
def test_early_stream_errors(ports):
    ours, theirs = generate(ports, "counter", "generate_stream", fail_at=0)
    assert_error(ours, 502, "model_error", "as ordered")
    assert theirs.is_error and list(events(theirs.iter_lines())) == [
        (None, {"error": "as ordered"})
    ]


@difference("`generate_stream` pauses")
def test_heartbeats(ports):
    with ports.gateway.http.stream(
        "POST", "/v2/models/counter/generate_stream", json={"count": 2, "stall_at": 1}
    ) as ours:
        assert ": heartbeat" in ours.iter_lines()
    _, theirs = generate(ports, "counter", "generate_stream", count=2, pause_ms=50)
    assert {line[:5] for line in theirs.iter_lines()} == {"data:", ""}


# Other routes


@difference("A loaded model cannot complete an inference")
def test_readiness(ports):
    ports.infer("mortal", FLOAT, parameters={"die": True})
    for path in ("/v2/models/mortal/ready", "/v2/health/ready"):
        wait_for(lambda path=path: statuses(ports.ask("GET", path)) == [503, 200])


@difference("A health route answers 200")
def test_health_bodies(ports):
    for path, field in (("/v2/health/live", "live"), ("/v2/models/echo/ready", "ready")):
        ours, theirs = ports.served("GET", path)
        assert ours.json()[field] is True and theirs.content == b""


@difference("`ready` or `stats` names an unknown model")
def test_unknown_models(ports):
    for route in ("ready", "stats"):
        assert statuses(ports.ask("GET", f"/v2/models/nothing/{route}")) == [404, 400]


@difference("A client asks for `stats` or `index`")
def test_statistics(ports):
    for reply in ports.served("GET", "/v2/models/puppet/stats"):
        assert reply.json()["model_stats"][0]["execution_count"] > 0
    assert any("probe" in line for line in ports.triton.control("puppet").lines())


@difference("A config has dimensions in `graph_spec` or `initial_state`")
def test_config_dimensions(ports):
    configs = [reply.json() for reply in ports.served("GET", "/v2/models/witness/config")]
    specs = [config["optimization"]["cuda"]["graph_spec"][0] for config in configs]
    assert [spec["input"]["X"]["dim"] for spec in specs] == [[2], ["2"]]


@difference("A client uses the shared-memory, trace or logging routes")
def test_control_routes(ports):
    on_triton = dict.fromkeys(["systemsharedmemory/status", "trace/setting", "logging"], 200)
    for path in on_triton:
        assert_error(ports.gateway.http.get(f"/v2/{path}"), 403, "forbidden", "Triton's own port")
    if NEWER_FRONT_ENDS:  # without Triton's binary, they never answer on the trace route
        on_triton = {"systemsharedmemory/status": 503, "logging": 200}
    for path, status in on_triton.items():
        assert ports.triton.request("GET", f"/v2/{path}").status_code == status


@difference("A client loads or unloads a model")
def test_model_control(ports):
    load = ports.ask("POST", "/v2/repository/models/echo/load", headers={"key": "1"})
    assert load[0].status_code == 403 != load[1].status_code


@difference("A request names a `shared_memory_region`")
def test_regions(ports):
    outputs = [{"name": "X", "parameters": {"shared_memory_region": "mine"}}]
    ours, theirs = ports.infer("witness", X, outputs=outputs)
    assert_error(ours, 403, "forbidden")
    looked_for_it = "Unable to find shared memory region"
    assert ("is not supported" if NEWER_FRONT_ENDS else looked_for_it) in theirs.text


@difference("A client reads `extensions` in `GET /v2`")
def test_extensions(ports):
    ours, theirs = (set(reply.json()["extensions"]) for reply in ports.served("GET", "/v2"))
    assert ours - theirs == {"generate"}
    assert {"system_shared_memory", "model_repository", "trace", "logging"} <= theirs - ours


# HTTP, and what needs servers of its own


def both_ports(ports):
    return ports.gateway.port, ports.triton.http_port


@difference("A request is not valid HTTP/1.1")
def test_invalid_http(ports):
    for text in ONLY_ON_TRITON.values():
        for port, expected in zip(both_ports(ports), (400, 7), strict=True):
            with Caller(port, text) as caller:
                assert caller.answer() == expected


@difference("Stray bytes follow a request")
def test_stray_bytes(ports):
    for port, rest in zip(both_ports(ports), (b"HTTP/1.1 400", b""), strict=True):
        with Caller(port, post() + "\1\r\n") as caller:
            assert (caller.answer(), caller.rest()[:12]) == (7, rest)


@difference("A client half-closes, over TLS or under uvicorn or gunicorn")
def test_half_close(ports, tmp_path):
    with Instrumented(tmp_path, ports.triton, health={"required_models": ["puppet"]}) as uvicorn:
        for port, start in [(uvicorn.port, b""), (ports.triton.http_port, b"HTTP/1.1 200")]:
            with Caller(port) as caller:
                caller.send_and_half_close(post())
                assert caller.rest()[:12] == start


@difference("A BYTES value is a JSON object")
def test_objects(ports):
    (text,) = values(only_triton_refuses(echo(ports, "BYTES", [{"top_k": 1}], [1, 1])))
    assert json.loads(text) == {"top_k": 1}


@difference("A model gives its error a status")
def test_a_models_own_status(ports):
    replies = generate(ports, "counter", "generate_stream", fail_at=0, status="NOT_FOUND")
    assert statuses(replies) == [502, 400]
    assert statuses(generate(ports, "puppet", X=1, status="NOT_FOUND")) == [404, 400]


@difference("A client asks for all `stats`, under `--model-namespacing`")
def test_namespaced_statistics(tmp_path):
    with (
        Triton(tmp_path / "triton", {"echo": ECHO}, "--model-namespacing=true") as triton,
        Gateway(tmp_path, triton) as gateway,
    ):
        reply = only_triton_refuses(Ports(gateway, triton).ask("GET", "/v2/models/stats"))
    assert [each["name"] for each in reply.json()["model_stats"]] == ["echo"]
