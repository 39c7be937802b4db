"""A real API server judges the manifests, and their containers run as plain processes."""

import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import trustme
import yaml
from tritonclient.grpc import InferenceServerClient

from tests.deploy.stack import HTTP, ROOT, Container, new_address, run
from tests.support.repository import Control, puppet, write_repository
from tests.support.servers import Server, free_port, wait_for

LAYOUTS = ["sidecar", "tier"]


def render(name):
    return list(yaml.safe_load_all(run("kubectl", "kustomize", f"deploy/kubernetes/{name}")))


def pods(layout):
    deployments = (item for item in render(layout) if item["kind"] == "Deployment")
    return {item["metadata"]["name"]: item["spec"]["template"] for item in deployments}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    trustme.CA().private_key_pem.write_to_path(folder / "key.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    etcd = ["etcd", f"--data-dir={folder}/data", f"--listen-peer-urls={peer}"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    apiserver = [
        "kube-apiserver",
        f"--etcd-servers={store}",
        f"--cert-dir={folder}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--token-auth-file={folder}/tokens.csv",
        "--service-account-issuer=https://localhost",
        f"--service-account-key-file={folder}/key.pem",
        f"--service-account-signing-key-file={folder}/key.pem",
        "--disable-admission-plugins=ServiceAccount",  # no controller makes the default account
    ]
    client = ["kubectl", f"--kubeconfig={os.devnull}", f"--cache-dir={folder}/cache"]
    client += [f"--server=https://127.0.0.1:{port}", f"--token={token}"]
    client += [f"--certificate-authority={folder}/apiserver.crt"]

    def is_ready():
        return not subprocess.run([*client, "get", "--raw=/readyz"], capture_output=True).returncode

    with ExitStack() as running:
        for command in (etcd, apiserver):
            server = Server(folder / command[0], command).launch()
            running.callback(server.stop, signal.SIGKILL)
        server.wait_until(is_ready)
        yield lambda *words, **options: run(*client, "--warnings-as-errors", *words, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_api_server_accepts_the_layout_at_the_restricted_level(kubectl, layout):
    kubectl("create", "namespace", layout)
    kubectl("label", "namespace", layout, "pod-security.kubernetes.io/enforce=restricted")
    create = ("create", f"--namespace={layout}", "--validate=strict")
    kubectl(*create, "--kustomize", f"deploy/kubernetes/{layout}")
    # The level is enforced on pods alone, and no controller runs here to make them.
    for name, template in pods(layout).items():
        pod = {"apiVersion": "v1", "kind": "Pod", **template}
        pod["metadata"]["name"] = name
        kubectl(*create, "--filename=-", input=json.dumps(pod))
        del pod["spec"]["securityContext"]
        with pytest.raises(AssertionError, match="violates PodSecurity"):
            kubectl(*create, "--filename=-", input=json.dumps(pod))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_service_monitor_finds_a_port_of_a_pod(layout):
    services = [item for item in render(layout) if item["kind"] == "Service"]
    monitors = [item["spec"] for item in render("monitoring") if item["kind"] == "ServiceMonitor"]
    assert len(monitors) == 2
    for monitor in monitors:
        labels = monitor["selector"]["matchLabels"]
        [(service, port)] = [
            (each["spec"], port)
            for each in services
            for port in each["spec"]["ports"]
            if (each["metadata"]["labels"], port["name"])
            == (labels, monitor["endpoints"][0]["port"])
        ]
        assert service["clusterIP"] == "None"  # so it cannot be made a load balancer
        templates = pods(layout).values()
        [pod] = [t["spec"] for t in templates if t["metadata"]["labels"] == service["selector"]]
        containers = pod["containers"] + pod.get("initContainers", [])
        assert port["port"] in [p["containerPort"] for c in containers for p in c["ports"]]


def may_connect(layout, caller, pod, port):
    """What the layout's NetworkPolicies say, for a caller in the same namespace."""
    template = pods(layout)[pod]
    policies = [item["spec"] for item in render(layout) if item["kind"] == "NetworkPolicy"]
    own = [p for p in policies if p["podSelector"]["matchLabels"] == template["metadata"]["labels"]]
    if not own:
        return True
    numbers = {p["name"]: p["containerPort"] for p in template["spec"]["containers"][0]["ports"]}
    selector = {"matchLabels": {"app.kubernetes.io/name": caller}}
    return any(
        port in [numbers.get(each["port"], each["port"]) for each in rule["ports"]]
        and ("from" not in rule or selector in [each["podSelector"] for each in rule["from"]])
        for policy in own
        for rule in policy["ingress"]
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_gateway_and_prometheus_may_reach_triton(layout):
    triton = "triton" if layout == "tier" else "triton-gateway"
    allowed = {
        (caller, port)
        for caller in ("stranger", "triton-gateway", "prometheus")
        for port in (8000, 8001, 8002)
        if may_connect(layout, caller, triton, port)
    }
    over_the_network = {("triton-gateway", 8001)} if layout == "tier" else set()
    assert allowed == {("prometheus", 8002), *over_the_network}
    assert all(may_connect(layout, "stranger", "triton-gateway", port) for port in (8080, 8081))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_prometheus_may_reach_the_gateways_metrics(layout):
    [gateway] = pods(layout)["triton-gateway"]["spec"]["containers"]
    assert {"name": "GATEWAY_METRICS__PORT", "value": "8082"} in gateway["env"]
    callers = "stranger", "triton", "triton-gateway", "prometheus"
    assert [c for c in callers if may_connect(layout, c, "triton-gateway", 8082)] == ["prometheus"]


def test_the_cluster_gets_the_same_alerts_as_compose():
    [rules] = [item for item in render("monitoring") if item["kind"] == "PrometheusRule"]
    assert rules["spec"] == yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())


class PodContainer(Container):
    def __init__(self, folder, spec, address, hosts):
        env = {variable["name"]: variable["value"] for variable in spec.get("env", ())}
        env |= {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "GATEWAY_HEALTH__HUNG_AFTER_MS": "2000",
            "GATEWAY_HEALTH__RESTART_AFTER_MS": "500",
        }
        super().__init__(folder / spec["name"], spec["command"], env, address, hosts)
        self._spec = spec

    def probe(self, kind):
        probe = self._spec[f"{kind}Probe"]
        if "exec" in probe:
            return self.passes(probe["exec"]["command"])
        ports = {port["name"]: port["containerPort"] for port in self._spec["ports"]}
        get = probe["httpGet"]
        return HTTP.get(f"http://{self.address}:{ports[get['port']]}{get['path']}").is_success

    def start(self):
        self.launch().wait_until(lambda: self.probe("startup"))
        return self


def containers(layout, folder):
    """Triton on two models, its gateway, and the control of one of the models."""
    repository = write_repository(folder, {"good": puppet(), "bad": puppet()})
    found = {}
    templates = pods(layout)
    hosts = {name: new_address() for name in templates}
    for name, template in templates.items():
        for spec in template["spec"]["containers"] + template["spec"].get("initContainers", []):
            if spec["name"] == "triton":
                spec["command"].insert(2, str(repository))
            found[spec["name"]] = PodContainer(folder, spec, hosts[name], hosts)
    return found["triton"], found["gateway"], Control(repository, "bad")


def test_in_the_sidecar_tritons_liveness_fails_on_a_hang_but_not_without_a_gateway(tmp_path):
    triton, gateway, bad = containers("sidecar", tmp_path)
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
    triton, gateway, bad = containers("tier", tmp_path)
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
