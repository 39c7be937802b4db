"""A long body goes past the HTTP parser, which must not lose its place in the connection."""

import gzip
import http.client
import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client import SharedFile, binary_outputs, binary_request, open_request
from tests.support.servers import Gateway, wait_for

pytestmark = pytest.mark.slow

KIB = 1024
PATH = "/v2/models/file/infer"


class Replies(SharedFile):
    def next(self):
        reply = http.client.HTTPResponse(self)
        reply.begin()
        content = reply.read()
        if reply.status == 200:
            return binary_outputs(reply.headers, content)["FILE"][2]
        return json.loads(content)["code"]


def upload(data, path=PATH, form="plain", **more):
    """The head and the body of a request for `data` to be sent back."""
    request = binary_request({"FILE": ("UINT8", (len(data),), data)})
    body, headers = request["content"], request["headers"] | more
    if form == "gzip":
        body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
    if form == "chunked":
        body, headers["Transfer-Encoding"] = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body), "chunked"
    else:
        headers["Content-Length"] = len(body)
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode(), body


def connect(gateway):
    return socket.create_connection(("127.0.0.1", gateway.port), timeout=60)


@pytest.mark.parametrize("seed", range(3))
def test_requests_sent_back_to_back_and_cut_anywhere_get_their_own_answers(gateway, seed):
    rng, stream, expected = random.Random(seed), b"", []
    for _ in range(40):
        size = rng.choice([1, 31 * KIB, 33 * KIB, 65 * KIB, 97 * KIB, 300 * KIB, 1100 * KIB])
        if rng.random() < 0.25:  # refused before its body is read, which looks like more requests
            path, data = "/v2/models/absent/infer", b"GET /v2 HTTP/1.1\r\n\r\n" * (size // 20)
        else:
            path, data = PATH, rng.randbytes(size)
        stream += b"".join(upload(data, path, rng.choice(["plain", "plain", "gzip", "chunked"])))
        expected.append(data if path == PATH else "not_found")
    cuts = sorted(rng.sample(range(len(stream)), 200))

    def send():
        for start, end in zip([0, *cuts], [*cuts, len(stream)], strict=True):
            connection.sendall(stream[start:end])

    with connect(gateway) as connection, ThreadPoolExecutor(1) as pool:
        sending, replies = pool.submit(send), Replies(connection)
        assert [replies.next() == wanted for wanted in expected] == [True] * len(expected)
        sending.result()


def test_a_caller_that_waits_for_leave_gets_it_and_may_close(gateway):
    data = random.Random(0).randbytes(500 * KIB)
    head, body = upload(data, Expect="100-continue", Connection="close")
    with connect(gateway) as connection:
        connection.sendall(head)
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        replies = Replies(connection)
        assert replies.next() == data
        assert replies.read() == b""


@pytest.mark.parametrize(
    ("head", "body_bytes", "code"),
    [
        ("POST http://x HTTP/1.1\r\nContent-Length: 100000", 0, "invalid_request"),
        (f"POST /infer HTTP/1.1\r\nContent-Length: {'0' * 5000}99999", 0, "invalid_request"),
        ("POST /infer?model=absent HTTP/1.0\r\nContent-Length: 20000000", 20_000_000, "not_found"),
    ],
    ids=["no path", "padded length", "HTTP/1.0"],
)
def test_an_odd_head_before_a_long_body_gets_a_plain_refusal(gateway, head, body_bytes, code):
    logged = len(gateway.log())
    with connect(gateway) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode() + bytes(body_bytes))
        assert Replies(connection).next() == code
    assert gateway.status("live") == 200
    assert "Traceback" not in gateway.log()[logged:]


def test_a_caller_that_leaves_half_way_gives_its_bytes_back(gateway):
    with open_request(gateway.port, bytes(200 * KIB), PATH, length=5000 * KIB):
        wait_for(lambda: gateway.metric("queued_bytes") == 5000 * KIB)
    wait_for(lambda: gateway.metric("requests_total", model="file", code="cancelled"))
    assert gateway.metric("queued_bytes") == 0


def test_an_upload_may_take_long_but_not_stall(triton, tmp_path):
    data = bytes(2000 * KIB)
    head, body = upload(data)
    with (
        Gateway(tmp_path, triton, limits={"upload_timeout_ms": 1000}) as gateway,
        connect(gateway) as steady,
        open_request(gateway.port, bytes(200 * KIB), PATH, length=400 * KIB) as stalled,
    ):
        steady.sendall(head)
        for start in range(0, len(body), 70 * KIB):
            steady.sendall(body[start : start + 70 * KIB])
            time.sleep(0.05)
        assert Replies(steady).next() == data
        assert Replies(stalled).next() == "slow_body"
