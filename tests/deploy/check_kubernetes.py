"""The pods' containers run as plain processes, with their commands, variables and probes."""

import base64
import subprocess

import pytest
import trustme
from tritonclient.grpc import InferenceServerClient

from tests.deploy.chart import PROGRAMS, PodContainer, kustomize, render
from tests.deploy.stack import HTTP, IMPATIENT, bare_tritonserver, new_address, run
from tests.support.repository import Control, puppet, write_repository
from tests.support.servers import wait_for


def containers(objects, folder):
    """Triton on two models, its gateway, and the control of one of the models."""
    repository = write_repository(folder, {"good": puppet(), "bad": puppet()})
    hosts = {name: new_address() for name in objects.pods()}
    objects.container("triton")[2]["command"].insert(2, str(repository))
    env = IMPATIENT | {"GATEWAY_SHUTDOWN__DELAY_MS": "0"}
    both = (PodContainer(objects, name, folder, hosts, env) for name in ("triton", "gateway"))
    return *both, Control(repository, "bad")


def with_tls():
    config = {"tls": {"cert_file": "tls.pem", "key_file": "tls.pem"}}
    objects = render({"config": config, "keys": {"secrets": ["tls"]}})
    pem = trustme.CA().issue_cert("models.example.com").private_key_and_cert_chain_pem.bytes()
    data = {"tls.pem": base64.b64encode(pem)}
    objects.append({"kind": "Secret", "metadata": {"name": "tls"}, "data": data})
    return objects


def with_image(layout, repository, *args):
    triton = {"image": "any", "repository": {"path": str(repository)}, "args": args}
    objects = render({"layout": layout, "triton": triton})
    command = objects.container("triton")[2]["command"]
    assert "rm -f /dev/shm/" in command[2]
    command[2] = command[2].replace("/dev/shm/", "/nowhere/")  # this /dev/shm is not ours alone
    return objects


@pytest.mark.parametrize("image", ["built on ours", "nvidia"])
def test_another_image_serves_the_repository(image, tmp_path):
    repository = write_repository(tmp_path, {"own": puppet()})
    objects, hosts = with_image("sidecar", repository), {"triton-gateway": new_address()}
    path = PROGRAMS if image != "nvidia" else f"{bare_tritonserver(tmp_path / 'image')}:{PROGRAMS}"
    with PodContainer(objects, "triton", tmp_path, hosts, {"PATH": path}) as triton:
        assert HTTP.get(f"http://{triton.address}:8000/v2/models/own/ready").is_success


@pytest.mark.parametrize(
    ("layout", "known", "given", "expected"),
    [
        ("sidecar", "--allow-client-shm", [], ["--allow-client-shm=true"]),
        (
            "sidecar",
            "--allow-client-shm",
            ["--allow-client-shm=false"],
            ["--allow-client-shm=false"],
        ),
        ("sidecar", "--allow-metrics", [], []),
        ("tier", "--allow-client-shm", [], []),
    ],
)
def test_shared_memory_is_allowed_where_it_is_used(layout, known, given, expected, tmp_path):
    """No release from 26.04 on runs here, so a script has its help and shows what it is given."""
    program = tmp_path / "tritonserver"
    program.write_text(
        f'#!/bin/sh\n[ "$1" != --help ] || {{ echo {known} >&2; exit 1; }}\necho "$@"'
    )
    program.chmod(0o755)
    command = with_image(layout, "/models", *given).container("triton")[2]["command"]
    flags = subprocess.check_output(command, env={"PATH": f"{tmp_path}:{PROGRAMS}"}, text=True)
    assert [flag for flag in flags.split() if "shm" in flag] == expected
    assert ("--grpc-address=127.0.0.1" in flags) == (layout == "sidecar")
    if layout == "sidecar":  # as in Compose
        watchdog = ["python3", "deploy/watchdog.py", "--if-known=--allow-client-shm=true"]
        flags = run(*watchdog, "http://127.0.0.1:1", program, *given)
        assert flags.split() == expected


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_in_the_sidecar_tritons_liveness_fails_on_a_hang_but_not_with_no_gateway(scheme, tmp_path):
    objects = kustomize("sidecar") if scheme == "http" else with_tls()
    triton, gateway, bad = containers(objects, tmp_path)
    with triton:
        assert triton.probe("liveness")
        with gateway:
            wait_for(lambda: gateway.probe("readiness"))
            assert triton.probe("liveness")
            bad.set("hang")
            wait_for(lambda: not triton.probe("liveness"), every=0.5)
            assert gateway.probe("liveness") and not gateway.probe("readiness")
            bad.clear("hang")


def test_in_the_tier_one_hung_model_leaves_the_gateway_ready(tmp_path):
    triton, gateway, bad = containers(kustomize("tier"), tmp_path)
    with triton, gateway:
        url = f"http://{gateway.address}:8080"
        wait_for(lambda: HTTP.get(f"{url}/health/deep").is_success)
        assert "gateway_ready" in HTTP.get(f"http://{gateway.address}:8082/metrics").text
        bad.set("hang")
        wait_for(lambda: HTTP.get(f"{url}/health/triton").status_code == 503)
        assert gateway.probe("readiness") and triton.probe("readiness")
        assert HTTP.post(f"{url}/infer", json={"model": "good", "inputs": {"X": [1]}}).is_success
        with InferenceServerClient(f"{gateway.address}:8081") as client:
            assert client.is_model_ready("good") and not client.is_model_ready("bad")
        bad.clear("hang")
