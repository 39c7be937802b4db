import gzip
import shutil
import zlib

import pytest

from tests.batch.rig import Run
from tests.compatibility.checks import cases, check_route
from tests.compatibility.record import FOLDER, assert_holds, read
from tests.support.servers import Gateway

KEY = {"Authorization": "Bearer first-key"}
ORIGIN = "https://app.test"
CASES = cases(read("http"))


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    auth, cors = {"api_keys_file": str(FOLDER / "keys.txt")}, {"origins": [ORIGIN]}
    folder = tmp_path_factory.mktemp("gateway")
    with Gateway(folder, triton, auth=auth, cors=cors, heartbeat_ms=20) as server:
        yield server


@pytest.mark.parametrize(("route", "case"), CASES)
def test_route(triton, gateway, route, case):
    check_route(triton, gateway, route, case, KEY)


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


def test_batch_goes_on_from_a_stored_output(gateway, tmp_path):
    folder = shutil.copytree(FOLDER.with_name("stored") / "batch-1", tmp_path / "batch")
    begun, env = (folder / "out.jsonl").read_bytes(), {"TRITON_GATEWAY_KEY": "first-key"}
    run = Run(folder, gateway.url, "puppet", "--keep", "id", env=env).ended(1)
    assert run.out.read_bytes().startswith(begun)
    answer, error = run.lines()[1:]
    assert_holds(answer, {"row": 2, "id": "b", "outputs": {"Y": [2]}})
    assert_holds(error, {"row": 3, "id": "c", "error": "<text>", "code": "invalid_request"})
