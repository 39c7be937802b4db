"""A status that a model chose is the model's answer. It says nothing about the replica."""

import pytest

from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

X = {"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}
STATUSES = {
    "NOT_FOUND": 404,
    "UNAVAILABLE": 503,
    "UNSUPPORTED": 501,
    "ALREADY_EXISTS": 400,
    "CANCELLED": 400,
    "UNKNOWN": 400,
}
# What a model passes on from a service that it calls can sound like news of Triton itself.
MESSAGES = [
    "no such user",
    "failed to connect to all addresses; Connection refused",
    "Socket closed",
    "Server not ready",
    "the name should be at least 3 letters",
    "Request for unknown model: 'helper' is not found",
    "This protocol is restricted, expecting header 'triton-grpc-protocol-admin'",
]


@pytest.fixture(scope="module")
def tritons(tmp_path_factory):
    sources = {"puppet": models.puppet()}
    first, second = (Triton(tmp_path_factory.mktemp("triton"), sources) for _ in range(2))
    with first, second:
        yield first, second


@pytest.fixture(scope="module")
def gateway(tritons, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), *tritons) as server:
        wait_for(lambda: server.metric("model_health", state="healthy") == 2)
        yield server


@pytest.mark.parametrize("message", MESSAGES)
@pytest.mark.parametrize("name", STATUSES)
def test_v2_gives_tritons_status_and_nothing_is_retried(gateway, tritons, name, message):
    order, request_id = {"status": name, "message": message}, f"{name} {message}"
    body = {"inputs": [X], "parameters": order}
    direct = tritons[0].request("POST", "/v2/models/puppet/infer", json=body)
    assert direct.status_code == STATUSES[name]
    for response, status in [
        (
            gateway.http.post("/v2/models/puppet/infer", json=body | {"id": request_id}),
            STATUSES[name],
        ),
        (gateway.http.post("/v2/models/puppet/generate", json={"X": 1, **order}), STATUSES[name]),
        (gateway.infer("puppet", {"X": [1]}, parameters=order), 502),
    ]:
        assert_error(response, status, "model_error", message)
    assert sum(triton.control("puppet").lines().count(request_id) for triton in tritons) == 1
    assert gateway.metric("retries_total") == gateway.metric("ejections_total") == 0
    assert "not reachable" not in gateway.log()


def test_the_log_has_the_status_that_the_caller_got(tritons, tmp_path):
    with Gateway(tmp_path, tritons[0]) as gateway:
        gateway.http.post("/v2/models/puppet/generate", json={"X": 1, "status": "NOT_FOUND"})
        (line,) = wait_for(lambda: [each for each in gateway.log_lines() if "code" in each])
    assert (line["status"], line["code"]) == (404, "model_error")
