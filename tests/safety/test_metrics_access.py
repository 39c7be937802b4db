"""/metrics names every tenant and model, so it is only for those who may see them all."""

import sys

import httpx
import pytest
import yaml

from tests.support.client import assert_error
from tests.support.servers import Gateway, free_port, wait_for
from tests.tenants.teams import as_tenant, with_keys

pytestmark = pytest.mark.slow

SERVERS = {
    "serve": None,
    "uvicorn": "uvicorn --factory gateway.app:create_app --port {port}",
    "gunicorn": "gunicorn -k uvicorn_worker.UvicornWorker -b 127.0.0.1:{port} --no-control-socket"
    " gateway.app:create_app()",
}


def statuses(gateway, caller):
    headers = as_tenant(caller) if caller else {}
    return {
        gateway.http.request(method, path, headers=headers).status_code
        for method in ("GET", "HEAD")
        for path in ("/metrics", "/metrics/", "/%6detrics?x=1")
    }


@pytest.mark.parametrize("server", SERVERS)
def test_it_needs_a_key_and_then_an_admins_as_reloads_bring_them(triton, tmp_path, server):
    def reload(**settings):
        (tmp_path / "gateway.yaml").write_text(yaml.safe_dump(first | settings))

    tenants = with_keys(tmp_path, search={}, ops={"admin": True})
    gateway = Gateway(tmp_path, triton, tenants={"default": {"models": ["*"]}})
    first = yaml.safe_load((tmp_path / "gateway.yaml").read_text())
    if command := SERVERS[server]:
        gateway.command = [sys.executable, "-m", *command.format(port=gateway.port).split()]
    with gateway:
        assert statuses(gateway, None) == {200}

        reload(tenants={}, auth={"api_keys_file": "search.keys"})
        wait_for(lambda: statuses(gateway, None) == {401})
        assert [statuses(gateway, each) for each in ("wrong", "search")] == [{401}, {200}]

        reload(tenants=tenants)
        wait_for(lambda: statuses(gateway, "search") == {403})
        assert [statuses(gateway, each) for each in (None, "ops")] == [{401}, {200}]
        refusal = gateway.http.get("/metrics", headers=as_tenant("search"))
        assert_error(refusal, 403, "forbidden", "admin: true", "metrics.port")


def test_only_its_own_port_names_a_tenant_or_a_model_with_no_key(triton, tmp_path):
    port, tenants = free_port(), with_keys(tmp_path, billing={}, guest={"models": ["signs"]})
    with Gateway(tmp_path, triton, tenants=tenants, metrics={"port": port}) as gateway:
        gateway.infer("puppet", {"X": [1]}, as_tenant("billing")).raise_for_status()
        wait_for(lambda: 'tenant="billing"' in httpx.get(f"http://127.0.0.1:{port}/metrics").text)
        document = gateway.http.get("/openapi.json", headers=as_tenant("guest")).json()
        paths = [p for p, methods in document["paths"].items() if "get" in methods and "{" not in p]
        assert "/metrics" in paths
        for headers in {}, as_tenant("guest"):
            for path in (*paths, "/", "/docs", "/openapi.json", "/models/puppe"):
                text = gateway.http.get(path, headers=headers).text
                assert "puppet" not in text and "billing" not in text, path
