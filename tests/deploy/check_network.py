"""Who may connect to what, by the NetworkPolicies' rules, and what Prometheus finds."""

import pytest

from tests.deploy.chart import kustomize, render

NAME, RELEASE = "app.kubernetes.io/name", "app.kubernetes.io/instance"
PUBLIC = {8080, 8081}


def selects(selector, labels):
    return selector["matchLabels"].items() <= labels.items()


def ports(pod):
    containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    return {port["name"]: port["containerPort"] for each in containers for port in each["ports"]}


def open_ports(objects, caller):
    """For a caller with these labels, in the same namespace."""
    found = set()
    policies = [each["spec"] for each in objects.all("NetworkPolicy").values()]
    for pod in objects.pods().values():
        own = [each for each in policies if selects(each["podSelector"], pod["metadata"]["labels"])]
        assert own
        for rule in (rule for policy in own for rule in policy["ingress"] or ()):
            if not rule.get("from") or any(selects(p["podSelector"], caller) for p in rule["from"]):
                found |= {ports(pod).get(each["port"], each["port"]) for each in rule["ports"]}
    return found


@pytest.fixture(scope="module", params=["sidecar", "tier", "sidecar-folder", "tier-folder"])
def objects(request):
    layout, _, folder = request.param.partition("-")
    if folder:
        found = kustomize(layout)
        found += kustomize("monitoring")
        return found
    return render({"layout": layout, "valkey": {"enabled": True}, "monitoring": {"enabled": True}})


def test_who_may_connect(objects):
    gateway = objects.pods()["triton-gateway"]["metadata"]["labels"]
    behind = {8001} if objects.container("triton")[0] != "triton-gateway" else set()
    behind |= {6379} if objects.all("StatefulSet") else set()
    assert open_ports(objects, gateway) == PUBLIC | behind
    assert open_ports(objects, {NAME: "prometheus"}) == PUBLIC | {8002, 8082}
    assert open_ports(objects, {NAME: "triton"}) == open_ports(objects, {}) == PUBLIC
    if RELEASE in gateway:
        assert open_ports(objects, gateway | {RELEASE: "another"}) == PUBLIC


@pytest.mark.parametrize("layout", ["sidecar", "tier"])
def test_an_empty_list_of_scrapers_admits_nobody(layout):
    callers = [{"podSelector": {"matchLabels": {NAME: "nginx"}}}]
    objects = render({"layout": layout, "networkPolicy": {"prometheus": [], "callers": callers}})
    assert open_ports(objects, {NAME: "prometheus"}) == set()
    assert open_ports(objects, {NAME: "nginx"}) == PUBLIC


def test_each_service_monitor_finds_a_port_of_a_pod(objects):
    monitors = objects.all("ServiceMonitor").values()
    assert len(monitors) == 2
    for monitor in monitors:
        [(service, port)] = [
            (each["spec"], port)
            for each in objects.all("Service").values()
            for port in each["spec"]["ports"]
            if selects(monitor["spec"]["selector"], each["metadata"]["labels"])
            and port["name"] == monitor["spec"]["endpoints"][0]["port"]
        ]
        assert service["clusterIP"] == "None"  # so it cannot be made a load balancer
        [pod] = [
            p for p in objects.pods().values() if p["metadata"]["labels"] == service["selector"]
        ]
        assert port["port"] in ports(pod).values()
