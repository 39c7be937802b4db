import contextlib
import gzip
import http.client
import json
import socket
import threading

import pytest

from tests.support.client import assert_error, binary_request, open_request
from tests.support.servers import Gateway, wait_for

MIB = 2**20


@pytest.fixture(autouse=True)
def the_next_request_works(gateway):
    yield
    assert gateway.infer("puppet", {"X": [1]}).status_code == 200


@pytest.fixture(scope="module")
def impatient(triton, tmp_path_factory):
    limits = {"upload_timeout_ms": 700, "idle_timeout_ms": 700, "download_timeout_ms": 700}
    limits["max_body_bytes"] = MIB
    with Gateway(tmp_path_factory.mktemp("impatient"), triton, limits=limits) as server:
        yield server


def raw_reply(connection):
    with connection, http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, json.load(reply)


def peak_memory(gateway):
    with open(f"/proc/{gateway.workers()[0].pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def reset_peak_memory(gateway):
    with open(f"/proc/{gateway.workers()[0].pid}/clear_refs", "w") as file:
        file.write("5")
    return peak_memory(gateway)


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ("", "not valid JSON"),
        ("{'model': 'puppet'}", "double quotes"),
        ("[1]", "must be a JSON object"),
        ({}, "name the model"),
        ({"model": 1}, '"model" must be a string'),
        ({"model": "puppet", "input": {}}, 'did you mean "inputs"'),
        ({"model": "puppet"}, 'input "X" is missing'),
        ({"model": "puppet", "inputs": {"x": [1]}}, 'did you mean "X"'),
        ({"model": "puppet", "inputs": {"": [1, 2], "X": [1]}}, 'input "X" is given twice'),
        ({"model": "puppet", "inputs": [{"name": "X"}]}, "/v2/models/puppet/infer"),
        ({"model": "file", "inputs": {"FILE": "/9j/4AAQ"}}, '{"b64"'),
        ({"model": "puppet", "inputs": {"X": [[1]]}}, "unexpected shape [1, 1]"),
        ({"model": "puppet", "inputs": {"X": [1]}, "outputs": ["Z"]}, 'no output "Z"'),
        ({"model": "puppet", "inputs": {"X": [1]}, "timeout_ms": 0}, "above 0"),
        ({"model": "puppet", "inputs": {"X": [1]}, "parameters": {"a": [1]}}, 'parameter "a"'),
        ({"model": "puppet", "inputs": {"X": [1]}, "parameters": {"a": "b\0c"}}, "NUL"),
        ({"model": "puppet", "inputs": {"X": [1]}, "parameters": {"priority": "a"}}, "priority"),
        ({"model": "batch", "inputs": {"TEXT": []}}, "empty batch"),
        ({"model": "batch", "inputs": {"TEXT": ["a"], "VECTOR": [1]}}, "is one item, but"),
        ({"model": "batch", "inputs": {"TEXT": ["a"], "VECTOR": [[1], [2]]}}, "same batch size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_in_the_body_are_named(gateway, body, phrase):
    content = body if isinstance(body, str) else json.dumps(body)
    assert_error(gateway.http.post("/infer", content=content), 400, "invalid_request", phrase)


@pytest.mark.parametrize(
    ("query", "headers", "phrase"),
    [
        ("?modle=a", {}, 'did you mean "model"'),
        ("?model=echo", {}, "in the body but"),
        ("?timeout_ms=nan", {}, "above 0"),
        ("", {"X-Timeout-Ms": "5s"}, "X-Timeout-Ms"),
        ("", {"X-Priority": "urgent"}, "high, normal or low"),
        ("", {"Content-Encoding": "br"}, "use gzip or deflate"),
        ("", {"Content-Encoding": "gzip"}, "not one whole gzip stream"),
        ("", {"Content-Type": "multipart/form-data"}, "boundary"),
    ],
)
def test_mistakes_around_the_body_are_named(gateway, query, headers, phrase):
    body = json.dumps({"model": "puppet", "inputs": {"X": [1]}})
    reply = gateway.http.post(f"/infer{query}", content=body, headers=headers)
    assert_error(reply, 400, "invalid_request", phrase)


def test_every_error_has_the_one_format(gateway):
    assert gateway.http.head("/health/ready").status_code == 200
    assert_error(gateway.http.get("/nowhere"), 404, "not_found")
    assert_error(gateway.http.get("/infer"), 405, "invalid_request", "POST")
    assert_error(gateway.http.delete("/models"), 405, "invalid_request", "GET")
    assert_error(gateway.infer("pupet"), 404, "not_found", 'did you mean "puppet"')
    assert_error(gateway.infer("puppet", version=2), 404, "not_found", "versions are 1")
    assert_error(gateway.http.get("/models/%00%ff"), 404, "not_found")
    connection = socket.create_connection(("127.0.0.1", gateway.port))
    connection.sendall(b"not http\r\n\r\n")
    assert raw_reply(connection)[1]["code"] == "invalid_request"


@pytest.mark.parametrize(
    ("order", "status", "code"),
    [
        ({"status": "INVALID_ARG"}, 400, "invalid_request"),
        ({"status": "NOT_FOUND"}, 502, "model_error"),
        ({"status": "UNAVAILABLE"}, 502, "model_error"),
        ({"status": "CANCELLED"}, 502, "model_error"),
        ({"fail": "as ordered, in /srv/secret/x.py " + "." * 50_000}, 502, "model_error"),
    ],
    ids=lambda value: "",
)
def test_a_models_error_keeps_its_message_and_loses_its_paths(gateway, order, status, code):
    reply = gateway.infer("puppet", {"X": [1]}, parameters=order)
    assert_error(reply, status, code, "as ordered")
    assert ".py" not in reply.text


def v2_shape(shape, **rest):
    return {"json": {"inputs": [{"name": "FP32", "datatype": "FP32", "shape": shape, **rest}]}}


@pytest.mark.parametrize(
    ("request_", "status", "phrase"),
    [
        (v2_shape([10**9, 10**9], data=[1]), 400, '"data" has 1'),
        (v2_shape([10**12, 0], data=[]), 400, "very large lengths"),
        (v2_shape([-1, 1], data=[1]), 400, "whole numbers from 0"),
        (v2_shape([2, 3], data=[[1, 2], [3, 4], [5, 6]]), 400, "nested as [3, 2]"),
        ({"json": {"inputs": v2_shape([1, 1], data=[1])["json"]["inputs"] * 99}}, 400, "twice"),
        (v2_shape([1, 1], datta=[1]), 400, 'did you mean "data"'),
        (v2_shape([1, 1], parameters={"binary_data_size": 10**12}), 400, "0 bytes are left"),
        (binary_request({"FP32": ("FP32", (10**6, 10**6), b"1234")}), 400, "but 4 were sent"),
        (binary_request({"BYTES": ("BYTES", (10**6, 10**6), bytes(8))}), 400, "inside element 2"),
        (binary_request({"BYTES": ("BYTES", (1, 1), b"\xff" * 4)}), 400, "inside element 0"),
        ({"content": b"[" * 900}, 400, "JSON"),
        ({"content": b"[" * 100_000}, 400, "nested too deeply"),
        ({"content": b"[" * 5 * MIB}, 413, "nested very deeply"),
        ({"content": b'{"inputs":' + b"[" * MIB + b"]" * MIB + b"}"}, 400, "must be a list"),
        (
            {
                "content": gzip.compress(bytes(200 * MIB), 1),
                "headers": {"Content-Encoding": "gzip"},
            },
            413,
            "decompressed",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_small_request_cannot_claim_much_memory(gateway, request_, status, phrase):
    before = reset_peak_memory(gateway)
    reply = gateway.http.post("/v2/models/echo/infer", **request_)
    assert_error(reply, status, {400: "invalid_request", 413: "too_large"}[status], phrase)
    assert peak_memory(gateway) - before < 32 * MIB


def test_a_declared_length_is_refused_before_any_of_it_is_sent(gateway):
    status, body = raw_reply(open_request(gateway.port, b"", length=128 * MIB + 1))
    assert status == 413 and "limits.max_body_bytes" in body["error"]


@pytest.mark.parametrize("headers", [{}, {"Connection": "close"}])
def test_a_caller_that_sends_it_all_first_still_reads_the_refusal(impatient, headers):
    for content in (bytes(20 * MIB), (bytes(MIB) for _ in range(20))):
        assert_error(
            impatient.http.post("/infer", content=content, headers=headers), 413, "too_large"
        )


def test_parts_and_headers_are_limited(gateway):
    files = {f"part{index}": b"" for index in range(65)}
    reply = gateway.http.post("/infer?model=echo", files=files)
    assert_error(reply, 413, "too_large", "limits.max_parts")
    reply = gateway.http.get("/models", headers={"X-Long": "a" * 70_000})
    assert_error(reply, 413, "too_large", "headers")


def test_trailers_are_limited_too(gateway):
    connection = socket.create_connection(("127.0.0.1", gateway.port), timeout=60)
    connection.sendall(b"POST /infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: ")
    with connection, pytest.raises(ConnectionError):
        for _ in range(64):
            connection.sendall(b"a" * MIB)


def test_an_offer_of_http_2_is_declined_and_the_request_served(gateway):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    assert gateway.infer("puppet", {"X": [2]}, offer).json()["outputs"]["Y"] == [2]
    assert gateway.http.get("/models", headers=offer).status_code == 200


def test_an_upload_that_stalls_or_trickles_is_ended(impatient):
    status, body = raw_reply(open_request(impatient.port, b"{", length=1000))
    assert (status, body["code"]) == (408, "slow_body")

    connection, done = open_request(impatient.port, b"{", length=100_000), threading.Event()

    def trickle():
        while not done.wait(0.1) and connection.fileno() >= 0:
            try:
                connection.send(b" ")
            except OSError:
                return

    threading.Thread(target=trickle).start()
    assert raw_reply(connection)[0] == 408
    done.set()


def test_idle_and_half_sent_connections_are_closed(impatient):
    with socket.create_connection(("127.0.0.1", impatient.port), timeout=60) as silent:
        half = socket.create_connection(("127.0.0.1", impatient.port), timeout=60)
        half.sendall(b"POST /infer HTTP/1.1\r\nHost")
        assert raw_reply(half)[0] == 408
        assert silent.recv(1) == b""


def test_a_caller_that_never_reads_is_dropped(impatient):
    (worker,) = impatient.workers()
    body = {"model": "counter", "parameters": {"count": 60, "padding": MIB // 2}}
    with open_request(impatient.port, body) as connection:
        assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        # Seen from the gateway's side, since the end reaches a caller only once it reads.
        caller = connection.getsockname()
        wait_for(lambda: caller not in [each.raddr for each in worker.net_connections()])
        received = 0
        with contextlib.suppress(ConnectionResetError):
            while data := connection.recv(MIB):
                received += len(data)
        assert received < 30 * MIB
    wait_for(lambda: impatient.metric("queued_bytes") == 0)
