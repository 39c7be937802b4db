"""Every front end's requests are kept exactly, and run again, on a real Triton."""

import json
import os
import pty
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gateway.capture.reader import Filter, Reader
from gateway.tensors.tensor import DTYPES, pack_elements
from tests.capture.rig import fail_test, ids, record_of, records, run
from tests.frontends.openai import setting as text
from tests.merging.calls import SOURCES
from tests.support import grpc_calls as grpc
from tests.support import repository as models
from tests.support.client import binary_request, fp32_request, open_request
from tests.support.servers import FEW_THREADS, Triton, wait_for
from tests.tenants.teams import as_tenant, with_keys

pytestmark = pytest.mark.slow

KEY = as_tenant("team")
Y = {"outputs": ["Y"]}  # the puppets' other output differs between them
SAMPLED_OF_TWELVE = 3  # sequence ids, at a share of 0.5. Every gateway must choose the same
MODELS = {
    "echo": models.ECHO,
    "parameters": models.PARAMETERS,
    "old": models.puppet("max_batch_size: 4"),
    "new": models.puppet("max_batch_size: 4"),
    "once": models.puppet("max_batch_size: 4"),
    "merged": SOURCES["batching"],
    "counter": models.counter(),
    "total": models.total(slots=2),
    **{name: text.MODELS[name] for name in ("embed", "bert", "vllm")},
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), MODELS, FEW_THREADS) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    own = text.model_settings(folder) | {"once": {"retry": False}, "merged": {"merge": True}}
    own |= {"total": {"capture": 0.5}, "new": {"capture": 0, "probe": "off"}}
    settings = {
        "models": {name: {"capture": 1} | own.get(name, {}) for name in [*MODELS, "nick", "gone"]},
        "aliases": {"nick": "new"},
        "capture": {"dir": "capture"},
        "tenants": with_keys(folder, team={}, guest={"models": ["echo"]}),
        "forward_headers": ["x-token"],
        "workers": 2,
    }
    with grpc.GrpcGateway(folder, triton, **settings) as server:
        server.http.headers.update(KEY)
        server.kept = folder / "capture"
        yield server


def kept(gateway, reply):
    return record_of(gateway.kept, reply.headers["x-request-id"])


def replay(gateway, to, *flags, **options):
    words = "replay", "--dir", gateway.kept, "--url", gateway.url, "--to", to, *flags
    done = run(*words, **{"key": "team-key"} | options)
    return done.stdout + (done.stderr or "")


def test_a_record_is_what_infer_was_given_and_wrote(gateway):
    inputs = {"FP32": [[0.1, "NaN"]], "BYTES": [["é", {"b64": "/w=="}]], "UINT64": [[2**64 - 1]]}
    parameters = {"on": True, "n": -3, "x": 0.5, "word": "w"}
    reply = gateway.infer("echo", inputs, {"X-Token": "hidden"}, parameters=parameters, id="mine")
    record = kept(gateway, reply)
    done = run("requests", "--config", gateway.folder / "gateway.yaml", "--id", "mine")
    assert json.loads(done.stdout) == record
    assert record.pop("ms") > 0 and record.pop("time").endswith("Z")
    assert record == {
        "id": reply.headers["x-request-id"],
        "body_id": "mine",
        "tenant": "team",
        "model": "echo",
        "version": "1",
        "status": 200,
        "code": "ok",
        "parameters": parameters,
        "inputs": inputs,
        "outputs": reply.json()["outputs"],
    }
    stored = b"".join(path.read_bytes() for path in gateway.kept.glob("*.sqlite"))
    assert b"mine" in stored and b"hidden" not in stored and b"team-key" not in stored
    one_item = gateway.infer("old", {"X": [1, 2]})
    assert kept(gateway, one_item)["outputs"] == one_item.json()["outputs"]


def test_every_bit_survives_shared_memory_and_a_replay(gateway):
    rng, sent = np.random.default_rng(0), {}
    for _ in range(4):
        inputs = {t: (t, (2, 9000), rng.bytes(18_000 * d.itemsize)) for t, d in DTYPES.items()}
        inputs |= {
            "BOOL": ("BOOL", (3, 0), b""),
            "BYTES": ("BYTES", (1, 1), pack_elements([b"\0"])),
        }
        del inputs["BF16"]  # which the Python backend cannot echo
        reply = gateway.http.post("/v2/models/echo/infer", **binary_request(inputs))
        sent[reply.raise_for_status().headers["x-request-id"]] = inputs
    assert gateway.metric("shm_requests_total", model="echo")
    for request_id, inputs in sent.items():
        record_of(gateway.kept, request_id)
        with Reader(gateway.kept, fail_test) as reader:
            reader.select(Filter(id=request_id))
            (record,) = map(reader.read, reader.places())
        for tensors in record.requests[0].inputs, record.replies[0].outputs:
            assert {t.name: (t.datatype, t.shape, t.data()) for t in tensors} == inputs
    assert "(100%)" in replay(gateway, "echo:1", "--model", "echo", "--tolerance", "0")


def test_grpc_and_streams(gateway):
    def metadata(request_id):
        return {"metadata": [("authorization", KEY["Authorization"]), ("x-request-id", request_id)]}

    with grpc.Port(gateway) as port:
        port.infer(grpc.floats("old", [[3]]), **metadata("unary"))
        port.stream(grpc.request("counter", id="on-stream", count=2, tag="t"), **metadata("s"))
    assert record_of(gateway.kept, "unary")["outputs"]["Y"] == [[3]]
    both = [{"outputs": {"N": [n], "TAG": ["t"]}} for n in range(2)]
    order = {"count": 2, "tag": "t"}
    events = gateway.http.post("/v2/models/counter/generate_stream", json=order)
    for record in record_of(gateway.kept, "on-stream"), kept(gateway, events):
        assert (record["responses"], "complete" in record) == (both, False)
    assert kept(gateway, gateway.infer("counter", parameters={"count": 0}))["responses"] == []
    broken = kept(gateway, gateway.infer("counter", parameters=order | {"count": 5, "fail_at": 2}))
    assert (broken["code"], broken["responses"], broken["complete"]) == ("model_error", both, False)
    printed = replay(gateway, "counter", "--model", "counter")
    assert "3 of 3 requests" in printed and "1 failed again" in printed


def test_a_hang_up(gateway):
    headers = f"Authorization: {KEY['Authorization']}\r\nAccept: text/event-stream\r\n"
    body = {"model": "vllm", "id": "left"}
    body["inputs"] = {"text_input": text.script("a", then="repeat", pause=0.5), "stream": True}
    with open_request(gateway.port, body, headers=headers) as connection:
        seen = b""
        while b"data: " not in seen:
            seen += connection.recv(4096)
    record = record_of(gateway.kept, "left")
    assert (record["status"], record["code"], record["complete"]) == (499, "cancelled", False)
    assert record["responses"][0]["outputs"]["text_output"] == ["a"]


def test_openai(gateway):
    def post(route, **body):
        return gateway.http.post(f"/v1/{route}", json=body).raise_for_status()

    texts = ["a" * count for count in range(1, 11)]
    record = kept(gateway, post("embeddings", model="embed", input=texts))
    assert record["inputs"] == {"TEXT": [[each] for each in texts]}
    assert [vector[0] for vector in record["outputs"]["OUT"]] == [*range(1, 11)]
    assert "1 of 1 request" in replay(gateway, "embed", "--id", record["id"], "--cosine", "1")

    record = kept(gateway, post("embeddings", model="bert", input=["a"] * 4 + ["a b c " * 3]))
    widths = [len(each) for each in record["inputs"]["input_ids"]]
    assert [len(each) for each in record["outputs"]["last_hidden_state"]] == widths
    assert (len(widths), len(set(widths))) == (5, 2)
    assert "1 of 1 request" in replay(gateway, "bert", "--id", record["id"])

    prompt = text.script("a", "b", "c", "d", pause=0.05)
    reply = post(
        "chat/completions", model="vllm", messages=[{"role": "user", "content": prompt}], stop="b"
    )
    record = record_of(gateway.kept, reply.json()["id"])
    assert [each["outputs"]["text_output"] for each in record["responses"]] == [["a"], ["b"]]
    assert "1 of 1 request" in replay(gateway, "vllm", "--id", reply.json()["id"])


def test_merged_and_split_requests_hold_their_own_rows(gateway):
    def send(number):
        return gateway.infer("merged", {"ID": [[number]]}, parameters={"sleep_ms": 50})

    with ThreadPoolExecutor(12) as pool:
        found = [kept(gateway, reply) for reply in list(pool.map(send, range(1, 25)))]
    assert [(r["inputs"]["ID"], r["outputs"]["ID"]) for r in found] == [
        ([[n]], [[n]]) for n in range(1, 25)
    ]
    assert max(record["outputs"]["ROWS"][0][0] for record in found) > 1
    rows = [[number] for number in range(11)]
    record = kept(gateway, gateway.infer("old", {"X": rows}, {"X-Split-Batch": "true"}, **Y))
    assert record["inputs"]["X"] == record["outputs"]["Y"] == rows
    assert "1 of 1 request" in replay(gateway, "new", "--id", record["id"])


def test_errors_and_what_is_not_kept(gateway):
    not_kept = [
        gateway.infer("new", {"X": [1]}),
        gateway.infer("made-up", {"X": [1]}),
        gateway.infer("old", {"X": [1]}, as_tenant("guest")),
        gateway.infer("old", {"X": [1]}, as_tenant("nobody")),
        gateway.infer("old", {"X": [1]}, {"X-Replay": "true", "X-Priority": "low"}),
        gateway.http.post("/v2/models/old/infer", **fp32_request(np.zeros((1, 2_200_000)))),
    ]
    assert [reply.status_code for reply in not_kept] == [200, 404, 404, 401, 200, 200]
    assert gateway.metric("captured_total", model="old", result="dropped_size") == 1
    assert gateway.metric("captured_total", model="old", result="replay") == 1
    wait_for(lambda: "a replay is not captured" in gateway.log())
    assert kept(gateway, gateway.infer("old", {"X": [1]}, {"X-Replay": "true"}))
    for model, inputs, parameters, kept_inputs in [
        ("old", {"X": [1]}, {"status": "INTERNAL"}, {"X": [1]}),
        ("old", {"\ud800": [1]}, {}, None),
        ("gone", {"X": [1]}, {}, None),
    ]:
        record = kept(gateway, reply := gateway.infer(model, inputs, parameters=parameters))
        told = reply.status_code, reply.json()["code"], reply.json()["error"]
        assert (record["status"], record["code"], record["error"]) == told
        assert (record["model"], record["inputs"], record["outputs"]) == (model, kept_inputs, None)
    assert "Nothing could be compared" in replay(gateway, "old", "--id", record["id"], code=1)
    wait_for(lambda: gateway.metric("captured_total", result="kept") == len(ids(gateway.kept)))
    assert not {"probe", *(r.headers["x-request-id"] for r in not_kept)} & {*ids(gateway.kept)}


def test_a_replay_tells_a_good_model_from_a_bad_one(gateway, triton):
    control, flags = triton.control("new"), ("--model", "nick")
    replies = [gateway.infer("nick", {"X": [x, 0]}, **Y) for x in range(30)]
    found = [kept(gateway, reply) for reply in replies]
    assert {(record["model"], record["alias"]) for record in found} == {("new", "nick")}
    assert "30 of 30 requests (100%)" in replay(gateway, "nick", *flags)
    assert gateway.metric("captured_total", model="new", result="replay") == 30
    assert "25 of 25" in replay(gateway, "old", *flags, "--since", found[5]["time"])
    try:
        control.set("nonsense")
        printed = replay(gateway, "new:1", *flags, code=1)
        assert "0 of 30 requests (0%). Differing: 30" in printed
        assert f'{found[0]["id"]}: output "Y" differs by more than' in printed
        assert "30 of 30" in replay(gateway, "new", *flags, "--top", "1")
        control.clear("nonsense")
        control.set("picky")
        runs = len(control.lines())
        printed = replay(gateway, "new", *flags, code=1)
        assert f"model_error: 1. The first is {found[0]['id']}" in printed
        assert len(control.lines()) == runs + 30  # a second try would hide a flaky model
    finally:
        control.clear("nonsense")
        control.clear("picky")
    assert len(records(gateway.kept, model="nick")) == 30


def test_parameters_are_replayed_and_a_terminal_shows_progress(gateway):
    for value in 1.5, "é", False:  # one at a time, since Triton gives them in any order
        kept(gateway, gateway.infer("parameters", parameters={"a": value}))
    screen, terminal = pty.openpty()
    try:
        assert "3 of 3" in replay(gateway, "parameters", "--model", "parameters", stderr=terminal)
        assert b"0 of 3 requests (0%)" in os.read(screen, 4096)
    finally:
        os.close(screen)
        os.close(terminal)


def test_a_models_own_503_is_not_waited_out(gateway):
    record = kept(gateway, gateway.infer("old", {"X": [1]}, parameters={"status": "UNAVAILABLE"}))
    assert "1 failed again" in replay(gateway, "old", "--id", record["id"], code=1)


def test_what_a_replay_refuses(gateway, triton):
    one = "--id", kept(gateway, gateway.infer("once", {"X": [1]}))["id"]
    assert "retry: false" in replay(gateway, "once", *one, code=1)
    assert len(triton.control("once").lines()) == 1
    assert "1 of 1" in replay(gateway, "once", *one, "--force")
    assert "version 7" in replay(gateway, "old:7", *one, code=1)
    assert "TRITON_GATEWAY_KEY" in replay(gateway, "old", *one, code=1, key="wrong")
    assert "nothing to replay" in replay(gateway, "old", "--id", uuid.uuid4(), code=1)
    assert "at most 1" in replay(gateway, "old", "--cosine", "99", code=1)


def test_sequences_are_sampled_and_replayed_whole_under_new_ids(gateway):
    def step(sequence, x, **flags):
        parameters = {"sequence_id": sequence, **flags}
        headers = {"Connection": "close"}  # so that both workers get steps
        return gateway.infer("total", {"X": x}, headers, parameters=parameters).json()["outputs"]

    for sequence in [*range(1, 13), *range(1, 13)]:
        step(sequence, 1, sequence_start=True), step(sequence, 2)
        assert step(sequence, 3, sequence_end=True)["TOTAL"] == [6]
    count = 6 * SAMPLED_OF_TWELVE
    wait_for(lambda: len(ids(gateway.kept, model="total")) >= count)
    found = records(gateway.kept, model="total")
    sampled = [record["parameters"]["sequence_id"] for record in found]
    assert {sampled.count(sequence) for sequence in range(1, 13)} == {0, 6}

    step(sampled[0], 100, sequence_start=True)  # a live one, which the replay must leave alone
    wait_for(lambda: len(ids(gateway.kept, model="total")) > count)
    printed = replay(gateway, "total", "--model", "total")
    assert f"{count} of {count} requests" in printed and "not whole: 1." in printed
    assert "3 of 3 requests" in replay(gateway, "total", "--id", found[1]["id"])
    assert step(sampled[0], 1, sequence_end=True)["TOTAL"] == [101]
