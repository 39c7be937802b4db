"""The guide's nginx config, in a real nginx."""

import getpass
import json
import queue
import socket
import ssl
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import trustme

from tests.docs.reader import blocks
from tests.support.repository import counter, puppet
from tests.support.servers import Gateway, Server, Triton, free_port, wait_for

KEY = {"authorization": "Bearer secret"}
LARGE = np.arange(8_000_000, dtype=np.float32)
ENDLESS = {"count": 2, "stall_at": 1}  # one response, and then none until the caller has gone


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("nginx"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path(folder / "tls.key")
    certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    authority.cert_pem.write_to_path(folder / "ca.crt")
    (folder / "keys").write_text("secret\n")
    address, grpc_port = f"127.0.0.1:{free_port()}", free_port()
    with ExitStack() as running:
        models = {"puppet": puppet(), "counter": counter()}
        triton = running.enter_context(Triton(folder / "triton", models))
        settings = {"grpc_port": grpc_port, "auth": {"api_keys_file": "keys"}}
        settings["limits"] = {"max_body_bytes": "40MB"}
        gateway = running.enter_context(Gateway(folder, triton, **settings))
        [site] = [text for language, text in blocks("deployment.md") if language == "nginx"]
        site = site.replace("triton-gateway:8080", f"127.0.0.1:{gateway.port}")
        site = site.replace("triton-gateway:8081", f"127.0.0.1:{grpc_port}")
        site = site.replace("listen 443", f"listen {address}").replace(
            "/etc/nginx/tls", str(folder)
        )
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        own = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        (folder / "nginx.conf").write_text(
            f"daemon off; user {getpass.getuser()}; pid {folder}/pid; error_log stderr; events {{}}"
            f"http {{ access_log off; {own}\n{site} }}"
        )
        nginx = Server(folder / "nginx", ["nginx", "-e", "stderr", "-c", folder / "nginx.conf"])
        running.callback(nginx.launch().stop)
        trust = ssl.create_default_context(cafile=folder / "ca.crt")
        options = {"base_url": f"https://{address}", "verify": trust, "headers": KEY, "timeout": 60}
        nginx.http = running.enter_context(httpx.Client(**options))
        nginx.wait_until(lambda: nginx.http.get("/health/ready").is_success)
        client = grpcclient.InferenceServerClient(
            address, ssl=True, root_certificates=folder / "ca.crt"
        )
        nginx.grpc, nginx.counter = running.enter_context(client), triton.control("counter")
        nginx.trust = trust
        yield nginx


def test_the_key_is_passed_on(front):
    assert front.http.get("/models").is_success
    assert front.http.get("/models", headers={"authorization": "Bearer no"}).status_code == 401
    with pytest.raises(grpcclient.InferenceServerException, match="UNAUTHENTICATED"):
        front.grpc.get_model_metadata("puppet")


def test_a_large_body_goes_both_ways(front):
    given = {"name": "X", "datatype": "FP32", "shape": LARGE.shape}
    given["parameters"] = {"binary_data_size": LARGE.nbytes}
    wanted = {"name": "Y", "parameters": {"binary_data": True}}
    head = json.dumps({"inputs": [given], "outputs": [wanted]}).encode()
    headers = {"inference-header-content-length": str(len(head))}
    body = head + LARGE.tobytes()
    reply = front.http.post("/v2/models/puppet/infer", content=body, headers=headers)
    assert reply.content.endswith(LARGE.tobytes())
    assert "temporary file" not in front.log()


def test_the_gateway_refuses_a_body_above_its_limit_before_it_is_sent(front):
    url = front.http.base_url
    plain = socket.create_connection((url.host, url.port), timeout=60)
    with front.trust.wrap_socket(plain, server_hostname=url.host) as caller:
        head = "POST /infer HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\n"
        caller.sendall(f"{head}Content-Length: 50000000\r\n\r\n{{".encode())
        reply = caller.recv(65536)
    assert reply.startswith(b"HTTP/1.1 413") and b"application/json" in reply


def test_an_event_arrives_before_its_stream_ends_and_a_hang_up_reaches_the_model(front):
    body = {"model": "counter", "id": "events", "inputs": {}, "parameters": ENDLESS}
    headers = {"accept": "text/event-stream"}
    with front.http.stream("POST", "/infer", json=body, headers=headers) as reply:
        assert '"N":[0]' in next(reply.iter_lines())
    wait_for(lambda: "events:cancelled" in front.counter.lines())


def test_grpc_takes_a_large_tensor(front):
    tensor = grpcclient.InferInput("X", LARGE.shape, "FP32")
    tensor.set_data_from_numpy(LARGE)
    assert np.array_equal(front.grpc.infer("puppet", [tensor], headers=KEY).as_numpy("Y"), LARGE)


def test_a_grpc_response_arrives_before_its_stream_ends(front):
    arrived = queue.Queue()
    front.grpc.start_stream(lambda result, error: arrived.put(error or result), headers=KEY)
    try:
        front.grpc.async_stream_infer("counter", [], parameters=ENDLESS)
        assert arrived.get(timeout=60).as_numpy("N").tolist() == [0]
    finally:
        front.grpc.stop_stream(cancel_requests=True)
