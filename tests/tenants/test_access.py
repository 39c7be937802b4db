import ssl

import httpx
import pytest
import trustme

from tests.support import repository as models
from tests.support.client import assert_error, open_request
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

X = {"X": [1]}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def locked(triton, tmp_path_factory):
    folder = tmp_path_factory.mktemp("locked")
    (folder / "v1").write_text("first-secret\n")
    (folder / "keys.txt").symlink_to("v1")
    settings = {"auth": {"api_keys_file": "keys.txt"}, "cors": {"origins": ["https://app.test"]}}
    with Gateway(folder, triton, **settings) as server:
        yield server


def test_every_route_but_health_needs_a_key(locked):
    for path in ("/models", "/v2", "/v2/models/puppet", "/openapi.json", "/nowhere"):
        assert_error(locked.http.get(path), 401, "unauthorized")
    for headers in (None, bearer("wrong")):
        reply = locked.infer("puppet", X, headers)
        assert_error(reply, 401, "unauthorized")
        assert reply.headers["www-authenticate"] == "Bearer"
    with open_request(locked.port, b"", length=10**6) as connection:  # before the body is read
        assert connection.recv(12) == b"HTTP/1.1 401"
    assert locked.metric("requests_total", code="unauthorized") == 3
    for check in ("live", "ready", "deep", "triton"):
        assert locked.http.get(f"/health/{check}?model=nothing").json() == {"status": "ok"}
    assert "puppet" in locked.http.get("/health/deep", headers=bearer("first-secret")).text


def test_cors_is_off_unless_set(gateway, locked):
    headers = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST"}
    allowed = "access-control-allow-origin"
    assert allowed not in gateway.http.options("/infer", headers=headers).headers
    assert locked.http.options("/infer", headers=headers).headers[allowed] == "https://app.test"
    assert allowed in locked.infer("puppet", X, {"Origin": "https://app.test"}).headers
    served = locked.infer("puppet", X, {"Origin": "https://app.test", **bearer("first-secret")})
    assert served.status_code == 200 and allowed in served.headers
    assert allowed not in locked.infer("puppet", X, {"Origin": "https://other.test"}).headers


def test_keys_follow_a_swapped_symlink_and_a_missing_file_admits_nobody(locked):
    def status(key):
        return locked.infer("puppet", X, bearer(key)).status_code

    assert status("first-secret") == 200
    (locked.folder / "v2").write_text("second-secret\n")
    (locked.folder / "next").symlink_to("v2")
    (locked.folder / "next").replace(locked.folder / "keys.txt")
    wait_for(lambda: status("second-secret") == 200)
    assert status("first-secret") == 401
    (locked.folder / "v2").unlink()
    wait_for(lambda: status("second-secret") == 401)
    assert "secret" not in locked.log()


def test_tls_for_callers_and_mutual_tls_to_triton(tmp_path):
    authority = trustme.CA()
    leaf = authority.issue_cert("localhost", "127.0.0.1")
    ca, cert, key = (str(tmp_path / f"{name}.pem") for name in ("ca", "cert", "key"))
    authority.cert_pem.write_to_path(ca)
    leaf.cert_chain_pems[0].write_to_path(cert)
    leaf.private_key_pem.write_to_path(key)
    flags = [f"--grpc-server-cert={cert}", f"--grpc-server-key={key}", f"--grpc-root-cert={ca}"]
    flags += ["--grpc-use-ssl=true", "--grpc-use-ssl-mutual=true"]
    pair = {"cert_file": cert, "key_file": key}
    with Triton(tmp_path / "triton", {"puppet": models.puppet()}, *flags) as triton:
        address = f"localhost:{triton.grpc_port}"
        with Gateway(tmp_path / "a", address, tls=pair, triton_tls={"ca_file": ca, **pair}) as a:
            trust = ssl.create_default_context(cafile=ca)
            with httpx.Client(base_url=a.url, verify=trust) as client:
                for x in ([1], list(range(300_000)), list(range(20_000)), [2]):
                    reply = client.post("/infer", json={"model": "puppet", "inputs": {"X": x}})
                    assert reply.json()["outputs"]["Y"] == x
        anonymous = Gateway(tmp_path / "b", address, triton_tls={"ca_file": ca}).start(ready=False)
        try:
            assert_error(anonymous.infer("puppet", X), 503, "unavailable")
        finally:
            anonymous.__exit__()
