import gzip
import json
import zlib

import pytest

from tests.compatibility.record import FOLDER, assert_holds, read
from tests.support.client import events
from tests.support.servers import Gateway

KEY = {"Authorization": "Bearer first-key"}
ORIGIN = "https://app.test"
CASES = [
    pytest.param(route, case, id=", ".join(filter(None, [route, case.get("about")])))
    for case in read("http")
    for route in (case["route"] if isinstance(case["route"], list) else [case["route"]])
]


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    auth, cors = {"api_keys_file": str(FOLDER / "keys.txt")}, {"origins": [ORIGIN]}
    folder = tmp_path_factory.mktemp("gateway")
    with Gateway(folder, triton, auth=auth, cors=cors, heartbeat_ms=20) as server:
        yield server


@pytest.mark.parametrize(("route", "case"), CASES)
def test_route(triton, gateway, route, case):
    send = {"headers": {}, **case.get("send", {})}
    keyless = gateway.http.request(*route.split(), **send)
    assert keyless.status_code == (200 if case.get("open") else 401)

    with gateway.http.stream(*route.split(), **send | {"headers": send["headers"] | KEY}) as reply:
        if "line" in case:
            assert case["line"] in reply.iter_lines()
            return
        reply.read()
    assert reply.status_code == case.get("status", 200), reply.text
    assert_holds(dict(reply.headers), {"x-request-id": "<text>", **case.get("headers", {})})
    if "events" in case:
        found = [{"event": name, "data": data} for name, data in events(reply.iter_lines())]
        assert_holds(found, case["events"])
    if "body" in case:
        length = int(reply.headers.get("inference-header-content-length", len(reply.content)))
        text = reply.content[:length].decode().replace(triton.address, "REPLICA")
        assert_holds(json.loads(text), case["body"])


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_a_compressed_body(gateway, coding):
    compress = {"gzip": gzip.compress, "deflate": zlib.compress}[coding]
    body, headers = compress(b'{"model": "parameters"}'), {"Content-Encoding": coding, **KEY}
    assert gateway.http.post("/infer", content=body, headers=headers).status_code == 200


def test_cors_headers(gateway):
    headers = gateway.infer("parameters", headers={"Origin": ORIGIN, **KEY}).headers
    assert headers["access-control-allow-origin"] == ORIGIN
    exposed = set(headers["access-control-expose-headers"].lower().split(", "))
    assert {"x-request-id", "server-timing", "retry-after"} <= exposed
    assert "inference-header-content-length" in exposed


def test_the_keys_file(gateway):
    keys = read("settings")["keys"]
    for key in keys["accepted"] + keys["refused"]:
        reply = gateway.http.get("/models", headers={"Authorization": f"Bearer {key}"})
        assert reply.status_code == (200 if key in keys["accepted"] else 401), key
