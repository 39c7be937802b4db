"""Listed headers reach the model as parameters. Nothing else does, and nothing poses as one."""

import json

import pytest

from tests.support.client import assert_error
from tests.support.servers import Gateway

pytestmark = pytest.mark.slow

KEY = {"Authorization": "Bearer k-1"}
ROUTES = {
    "/infer?model=parameters": lambda body: body["outputs"]["PARAMETERS"][0],
    "/v2/models/parameters/infer": lambda body: body["outputs"][0]["data"][0],
    "/v2/models/parameters/generate": lambda body: body["PARAMETERS"],
}
LISTED = [" X-Tenant", "x-api-key", "Authorization"]


@pytest.fixture(scope="module")
def keyed(triton, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    (folder / "keys").write_text("k-1\n")
    with Gateway(folder, triton, forward_headers=LISTED, auth={"api_keys_file": "keys"}) as server:
        server.http.headers.update(KEY)
        yield server


def seen(gateway, headers, route="/infer?model=parameters", **body):
    response = gateway.http.post(route, json=body, headers=headers)
    assert response.status_code == 200, response.text
    found = json.loads(ROUTES[route](response.json()))
    return {key: value for key, value in found.items() if key != "id"}


@pytest.mark.parametrize("route", ROUTES)
def test_only_listed_headers_pass(keyed, route):
    headers = {"X-TENANT": 'Zoë "7"'.encode(), "X-Other": "no"}
    assert seen(keyed, headers, route, parameters={"n": 1}) == {"x-tenant": 'Zoë "7"', "n": 1}
    assert seen(keyed, {}, route) == {}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("headers", [{}, {"X-Tenant": "real"}])
@pytest.mark.parametrize("name", ["x-tenant", "X-Tenant"])
def test_a_body_cannot_forge_one(keyed, route, headers, name):
    response = keyed.http.post(route, json={"parameters": {name: "forged"}}, headers=headers)
    assert_error(response, 400, "invalid_request", name, "forward_headers")


def test_nor_can_a_field_of_generate(keyed):
    response = keyed.http.post("/v2/models/parameters/generate", json={"x-tenant": "forged"})
    assert_error(response, 400, "invalid_request", "forward_headers")


def test_our_own_key_never_passes(keyed):
    for value in ("k-1", "Bearer k-1"):
        assert seen(keyed, {"X-Api-Key": value}) == {}
    assert seen(keyed, {"X-Api-Key": "k-12"}) == {"x-api-key": "k-12"}
    assert "ignoring authorization" in keyed.log()


def test_repeated_and_unreadable_headers(keyed):
    assert seen(keyed, [("x-tenant", "a"), ("x-tenant", "b")]) == {"x-tenant": "a, b"}
    response = keyed.infer("parameters", headers={"X-Tenant": b"\xff"})
    assert_error(response, 400, "invalid_request", "x-tenant", "UTF-8")


def test_without_keys_authorization_is_the_models_and_without_the_setting_nothing_passes(
    triton, gateway, tmp_path
):
    assert seen(gateway, {**KEY, "X-Tenant": "a"}) == {}
    with Gateway(tmp_path, triton, forward_headers=LISTED) as keyless:
        assert seen(keyless, KEY) == {"authorization": "Bearer k-1"}
