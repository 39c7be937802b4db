"""A real gateway answers damaged request lines, headers and framing with no 500, and serves on."""

import contextlib
import gzip
import random
import re
import socket

import pytest

from tests.support.damage import ROUNDS, SPLINTERS, splice
from tests.support.servers import Gateway

pytestmark = pytest.mark.slow

IN_HTTP = [
    *SPLINTERS[:-1],
    *(b"\r\n\r\n", b"\n", b": ", b" ", b";q=", b"%", b"%00", b"%ff", b"/", b"?", b"&", b"\xb2"),
    *(b"\r\nUpgrade: h2c\r\nConnection: upgrade", b"\r\nExpect: 100-continue", b"9" * 5000),
]
HEADERS = (
    b"Host: t\r\nAuthorization: Bearer key\r\nX-Timeout-Ms: 9000, 8000\r\nX-Priority: low\r\n"
    b"X-Request-Id: a\r\nX-Routing-Key: b\r\nX-Team: c\r\nAccept-Encoding: gzip;q=0.5, deflate\r\n"
    b"traceparent: 00-" + b"1" * 32 + b"-" + b"2" * 16 + b"-01\r\n"
    b"tracestate: a=b,c=d\r\nX-Split-Batch: true\r\n"
)
INFER = b'{"inputs": {"X": [1]}}'
V2 = b'{"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}]}'


def post(target, body, more=b"", version=b"1.1"):
    head = b"POST %b HTTP/%b\r\n%b%b" % (target, version, HEADERS, more)
    return b"%bContent-Length: %d\r\n\r\n" % (head, len(body)), body


# Each is the part to damage, and the rest.
REQUESTS = [
    post(b"/infer?model=rolled&version=1&timeout_ms=9000", INFER),
    post(b"/infer?model=puppet", INFER + b" " * 100_000, b"Connection: keep-alive\r\n", b"1.0"),
    post(
        b"/v2/models/puppet/versions/1/infer",
        V2,
        b"Inference-Header-Content-Length: %d\r\n" % len(V2),
    ),
    post(b"/v2/models/puppet/infer", gzip.compress(V2, mtime=0), b"Content-Encoding: gzip\r\n"),
    post(b"/v2/repository/index", b'{"ready": true}'),
    (
        b"POST /infer?model=puppet HTTP/1.1\r\nAuthorization: Bearer key\r\n"
        b"Transfer-Encoding: chunked\r\n\r\n%x;a=b\r\n%b\r\n0\r\nX: y\r\n\r\n"
        % (len(INFER), INFER),
        b"",
    ),
    *(
        (b"GET %b HTTP/1.1\r\nAuthorization: Bearer key\r\n\r\n" % target, b"")
        for target in (
            b"/status/example?model=puppet",
            b"/v2/models/rolled/versions/1/config",
            b"/models/puppet/openapi.json?version=1",
        )
    ),
    (b"GET /status HTTP/1.1\r\n%b\r\n" % HEADERS, b""),
]


@pytest.fixture
def gateway(triton, tmp_path):
    (tmp_path / "keys").write_text("key")
    settings = {"aliases": {"rolled": "puppet"}, "forward_headers": ["x-team"]}
    with Gateway(tmp_path, triton, auth={"api_keys_file": "keys"}, **settings) as server:
        yield server


def statuses(port, data):
    """Empty if the request never became whole."""
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
        reply = b""
        with contextlib.suppress(ConnectionError):
            while more := connection.recv(65536):
                reply += more
    return {int(status) for status in re.findall(rb"HTTP/1\.1 (\d{3}) ", reply)}


def test_damaged_http(gateway):
    rng, seen = random.Random(0), set()
    for _ in range(ROUNDS // 5):
        head, rest = rng.choice(REQUESTS)
        damaged = splice(head, rng, IN_HTTP)
        found = statuses(gateway.port, damaged + rest)
        assert found.isdisjoint({500, 502, 503}), damaged
        seen |= found
    assert {200, 400, 401, 404} <= seen
    for head, rest in REQUESTS:
        assert statuses(gateway.port, head + rest) == {200}, head
    assert "Traceback" not in gateway.log()
