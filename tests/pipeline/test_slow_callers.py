"""Callers that stall hold no more than the budget, and give way to those that do not."""

import contextlib
import http.client
import json
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import repository as models
from tests.support.client import arrays, binary_request, events, open_request
from tests.support.instrumented import Instrumented
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

MB = 10**6
BUDGET = 64 * MB
TENSORS = models.tensor("input", "COUNT", "INT32", [1])
TENSORS += models.tensor("output", "Y", "UINT8", [-1])
MODELS = {
    "filler": models.ModelSource("filler", TENSORS + "max_batch_size: 32 dynamic_batching {}"),
    "single": models.ModelSource("filler", TENSORS + "max_batch_size: 1"),
    "stream": models.ModelSource(
        "filler", TENSORS + "max_batch_size: 1 model_transaction_policy { decoupled: true }"
    ),
    "file": models.ModelSource("echo", models.both("FILE", "UINT8", [-1])),
}
SSE = "Accept: text/event-stream\r\n"


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), MODELS) as server:
        yield server


@pytest.fixture
def start(triton, tmp_path):
    """Each test gets a new gateway, which knows the size of no reply."""
    with contextlib.ExitStack() as stack:

        def start(kind=Gateway, **limits):
            settings = {"limits": {"max_queued_bytes": BUDGET, **limits}, "heartbeat_ms": 1}
            # Triton 2.51 can crash when a stream is cancelled at its last response.
            settings["models"] = {"stream": {"cancel": False}}
            settings["models"] |= {name: {"split": True} for name in ("single", "filler")}
            return stack.enter_context(kind(tmp_path, triton, **settings))

        yield start


@pytest.fixture
def stalled(start):
    """Closes the callers' connections before the gateway stops."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def ask(gateway, count, model="filler", binary=True):
    tensor = {"name": "COUNT", "datatype": "INT32", "shape": [1, 1], "data": [count]}
    body = {"inputs": [tensor], "parameters": {"binary_data_output": binary}}
    return open_request(gateway.port, body, f"/v2/models/{model}/infer")


def ask_infer(gateway, model, counts, headers=""):
    body = {"model": model, "inputs": {"COUNT": [[count] for count in counts]}}
    return open_request(gateway.port, body, headers=headers)


def read(connection):
    with connection, http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.read()


def answered(connections):
    return select.select(connections, [], [], 0)[0]


def send_file(gateway, size):
    request = binary_request({"FILE": ("UINT8", (size,), bytes(size))})
    return gateway.http.post("/v2/models/file/infer", **request)


@pytest.mark.parametrize(
    ("kind", "caller"),
    [
        (Gateway, lambda gateway: ask(gateway, 10 * MB)),
        (Gateway, lambda gateway: ask(gateway, 3 * MB, binary=False)),
        (Instrumented, lambda gateway: ask(gateway, 10 * MB)),
    ],
    ids=["binary", "JSON", "plain ASGI"],
)
def test_unread_replies_stay_near_the_budget_and_others_are_served(start, stalled, kind, caller):
    gateway, held = start(kind), []
    assert read(caller(gateway))[0] == 200
    callers = [stalled(caller(gateway)) for _ in range(8)]

    def all_answered():
        held.append(gateway.metric("queued_bytes"))
        assert send_file(gateway, 1000).status_code == 200
        return len(answered(callers)) == len(callers)

    wait_for(all_answered)
    status, body = read(caller(gateway))
    assert status == 200 and len(body) > 10 * MB
    assert 10 * MB < max(held) < 40 * MB
    assert gateway.metric("dropped_replies_total", model="filler") >= 6
    assert "Traceback" not in gateway.log()


@pytest.mark.parametrize("kind", [Gateway, Instrumented])
def test_unread_streams_give_way_and_a_read_one_is_whole(start, stalled, kind):
    gateway = start(kind)
    for _ in range(2):
        assert stalled(ask_infer(gateway, "stream", [3 * MB], SSE)).recv(12) == b"HTTP/1.1 200"
    status, body = read(ask_infer(gateway, "stream", [3 * MB], SSE))
    *responses, end = events(body.decode().splitlines())
    assert [data["outputs"]["Y"] == [[100] * 3 * MB] for _, data in responses] == [True] * 3
    assert (status, end) == (200, ("done", {"responses": 3}))
    assert gateway.metric("dropped_replies_total", model="stream") == 2
    wait_for(lambda: gateway.metric("queued_bytes") == 0)
    assert "Traceback" not in gateway.log()


def test_callers_that_read_wait_their_turn_and_all_are_served(start):
    gateway = start()
    with ThreadPoolExecutor(20) as pool:
        replies = pool.map(lambda _: read(ask(gateway, 10 * MB)), range(20))
        assert [(status, body[-10 * MB :].count(100)) for status, body in replies] == [
            (200, 10 * MB)
        ] * 20
    wait_for(lambda: gateway.metric("queued_bytes") == gateway.metric("inflight_requests") == 0)


def test_a_slow_but_steady_reader_outlasts_those_that_stopped(start, stalled):
    """It takes too little for the kernel to accept more, so only the socket shows its progress."""
    gateway = start(download_timeout_ms=3000)
    with ask(gateway, 15 * MB) as steady, http.client.HTTPResponse(steady) as reply:
        steady.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
        reply.begin()
        stopped = [stalled(ask(gateway, 15 * MB)) for _ in range(5)]
        late = stalled(ask(gateway, 15 * MB))
        body = b""
        while len(answered([*stopped, late])) < 6:
            body += reply.read(12_000)
            time.sleep(0.05)
        assert (body + reply.read())[-15 * MB :].count(100) == 15 * MB
    assert gateway.metric("dropped_replies_total") >= 4


def test_a_reply_that_gets_no_room_in_time_is_429_and_frees_its_permit(start, stalled):
    gateway = start()
    with ask(gateway, 30 * MB) as steady, ThreadPoolExecutor(1) as pool:
        steady.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
        steady.recv(12)
        tensor = {"name": "COUNT", "datatype": "INT32", "shape": [1, 1], "data": [1]}
        body = {"inputs": [tensor], "parameters": {"binary_data_output": True}}
        path, headers = "/v2/models/filler/infer", {"X-Timeout-Ms": "3000"}
        waiting = pool.submit(gateway.http.post, path, json=body, headers=headers)
        while not waiting.done():
            steady.recv(32_000)
            time.sleep(0.02)
        assert waiting.result().status_code == 429
        assert gateway.metric("shed_total", reason="bytes") == 1
        wait_for(lambda: gateway.metric("inflight_requests") == 0)


def test_a_split_batch_claims_its_whole_reply_after_its_first_piece(start, stalled):
    gateway = start()
    stalled(open_request(gateway.port, b"", "/infer?model=single", length=1000))
    wait_for(lambda: gateway.metric("queued_bytes"))
    status, body = read(ask_infer(gateway, "single", [MB] * 60))
    assert status == 429 and b"limits.max_queued_bytes" in body
    assert read(ask_infer(gateway, "single", [MB] * 3))[0] == 200


def test_split_batches_wait_for_room_before_they_become_json(start, stalled):
    gateway, held = start(), []
    callers = [stalled(ask_infer(gateway, "filler", [MB // 20] * 64)) for _ in range(10)]

    def all_answered():
        held.append(gateway.metric("queued_bytes"))
        return len(answered(callers)) == len(callers)

    wait_for(all_answered)
    assert read(ask_infer(gateway, "filler", [MB // 20] * 64))[0] == 200
    assert 10 * MB < max(held) < BUDGET * 9 / 8


def _declare(gateway, size, sent, priority="normal"):
    path, headers = "/v2/models/file/infer", f"X-Priority: {priority}\r\n"
    return open_request(gateway.port, bytes(sent), path, size, headers)


def _chunked(gateway, size):
    connection = socket.create_connection(("127.0.0.1", gateway.port), timeout=60)
    head = b"POST /v2/models/file/infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    connection.sendall(b"%b%x\r\n%b\r\n" % (head, size, bytes(size)))
    return connection


@pytest.mark.parametrize(
    ("kind", "count", "size", "upload"),
    [
        (Gateway, 4, 16 * MB, lambda gateway, size: _declare(gateway, size, 100_000, "high")),
        (Gateway, 3, 16 * MB, lambda gateway, size: _declare(gateway, size, size - 1)),
        (Gateway, 3, 16 * MB, _chunked),
        (Gateway, 240, 200_000, lambda gateway, size: _declare(gateway, size, 100)),
        (Instrumented, 3, 16 * MB, lambda gateway, size: _declare(gateway, size, 100_000)),
    ],
    ids=["high priority", "near their end", "chunked", "many", "plain ASGI"],
)
def test_stalled_uploads_shut_nobody_out(start, stalled, kind, count, size, upload):
    gateway = start(kind, upload_timeout_ms=600_000)
    uploads = [stalled(upload(gateway, size)) for _ in range(count)]
    wait_for(lambda: gateway.metric("queued_bytes") == count * size)
    assert send_file(gateway, 1000).status_code == 200
    assert wait_for(lambda: (reply := send_file(gateway, 20 * MB)).is_success and arrays(reply))
    dropped = wait_for(lambda: answered(uploads))
    assert len(dropped) < count
    status, body = read(dropped[0])
    assert status == 408 and "limits.max_queued_bytes" in json.loads(body)["error"]
    assert "Traceback" not in gateway.log()


def test_bodies_on_their_way_count_against_the_cpu_unless_they_stall(start):
    gateway, path = start(max_queued_bytes=4000 * MB), "/infer?model=file"
    body = b'{"inputs": {"FILE": [%b1]}}' % (b"1," * MB)
    assert gateway.http.post(path, content=body).status_code == 200

    def status_of_a_hurried_caller():
        with open_request(gateway.port, b"", path, 4 * MB, "X-Timeout-Ms: 20\r\n") as connection:
            return read(connection)[0]

    def refused_behind_a_burst():
        burst.close()
        for _ in range(200):
            burst.enter_context(open_request(gateway.port, b"", path, 4 * MB))
        return status_of_a_hurried_caller() == 429

    with contextlib.ExitStack() as burst:
        wait_for(refused_behind_a_burst)
        assert gateway.metric("shed_total", reason="cpu") == 1
        wait_for(lambda: status_of_a_hurried_caller() == 504)  # it was let in, and sent nothing
