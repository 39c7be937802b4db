"""A real API server judges the chart and the Kustomize folders."""

import json

import pytest

from tests.deploy.chart import CHART, kustomize, render
from tests.support.servers import wait_for

GPUS = {
    "image": "nvcr.io/nvidia/tritonserver:26.04-vllm-python-py3",
    "gpus": 1,
    "repository": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}},
}
KEDA = {"mode": "keda", "keda": {"prometheus": "http://prometheus:9090"}}
SECRET = {"secretKeyRef": {"name": "own", "key": "value"}}
POD = {
    "annotations": {"a": "1"},
    "labels": {"team": "ml"},
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "nodeSelector": {"pool": "gpu"},
    "serviceAccountName": "models",
}
EVERYTHING = {
    "image": {"registry": "registry.example.com", "tag": "1.10", "pullSecrets": ["pull"]},
    "config": {"auth": {"api_keys_file": "keys"}, "workers": 4},
    "keys": {"secrets": ["keys"]},
    "files": {"chat.jinja": "{{ messages }}"},
    "gateway": {
        "env": [{"name": "GATEWAY_SHUTDOWN__DELAY_MS", "valueFrom": SECRET}],
        "envFrom": [{"secretRef": {"name": "own"}}],
        "volumes": [{"name": "capture", "emptyDir": {}}],
        "volumeMounts": [{"name": "capture", "mountPath": "/capture"}],
        "pod": POD,
    },
    "triton": {**GPUS, "pod": POD, "startupSeconds": 2_000_000, "shmSize": 8_000_000_000},
    "valkey": {"enabled": True, "storage": 2_000_000_000, "storageClassName": "fast"},
    "monitoring": {"enabled": True, "labels": {"release": "prometheus"}},
    "service": {"type": "LoadBalancer", "annotations": {"internal": "true"}},
    "networkPolicy": {"callers": [{"podSelector": {"matchLabels": {"app": "nginx"}}}]},
}
INSTALLS = {
    "defaults": {},
    "sidecar-with-everything": {**EVERYTHING, "autoscaling": KEDA},
    "tier-with-everything": {**EVERYTHING, "layout": "tier", "autoscaling": {"mode": "hpa"}},
    "to-zero": {"layout": "tier", "autoscaling": {**KEDA, "minReplicas": 0}},
    "external": {"layout": "external", "config": {"triton": "triton.ml:8001"}},
}
# What users' patches name. A Deployment's selector cannot be changed.
GATEWAYS = {
    "Deployment": {"triton-gateway"},
    "Service": {"triton-gateway", "triton-gateway-metrics"},
    "PodDisruptionBudget": {"triton-gateway"},
    "NetworkPolicy": {"triton-gateway"},
}
BOTH = {"triton-gateway", "triton"}
SIDECAR = GATEWAYS | {
    "Service": {*BOTH, "triton-gateway-metrics"},
    "NetworkPolicy": BOTH,
    "HorizontalPodAutoscaler": {"triton-gateway"},
}
TIER = SIDECAR | dict.fromkeys(
    ["Deployment", "PodDisruptionBudget", "HorizontalPodAutoscaler"], BOTH
)
MONITORING = {"ServiceMonitor": BOTH, "PrometheusRule": {"triton-gateway"}}
FOLDERS = {"gateway": GATEWAYS, "sidecar": SIDECAR, "tier": TIER, "monitoring": MONITORING}


def create(cluster, namespace, objects, *options):
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    cluster.kubectl("create", "-n", namespace, "--validate=strict", "-f-", *options, input=text)


def as_pods(objects):
    """The level is enforced on pods alone, and no controller runs here to make them."""
    for name, template in objects.pods().items():
        pod = json.loads(json.dumps({"apiVersion": "v1", "kind": "Pod", **template}))
        pod["metadata"]["name"] = name
        pod["spec"].setdefault("volumes", [{"name": "data", "emptyDir": {}}])  # Valkey's claim
        yield pod


def install(cluster, namespace, values, release="triton-gateway"):
    arguments = "upgrade", "--install", release, CHART, "-n", namespace, "--values=-"
    cluster.helm(*arguments, input=json.dumps(values))


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_kustomize_folder_is_accepted_and_keeps_its_names(cluster, folder):
    objects = kustomize(folder)
    create(cluster, cluster.namespace(folder), [*objects, *as_pods(objects)], "--dry-run=server")
    assert {each["kind"]: set(objects.all(each["kind"])) for each in objects} == FOLDERS[folder]
    for name, each in objects.all("Deployment").items():
        assert each["spec"]["selector"] == {"matchLabels": {"app.kubernetes.io/name": name}}


@pytest.mark.parametrize("name", INSTALLS)
def test_the_chart_installs_at_the_restricted_level(cluster, name):
    objects = render(INSTALLS[name], "-n", cluster.namespace(name))
    create(cluster, name, [*objects, *as_pods(objects)], "--dry-run=server")
    install(cluster, name, INSTALLS[name])


def test_the_api_server_refuses_what_it_should(cluster):
    values = {"autoscaling": KEDA, "monitoring": {"enabled": True}}
    objects = render(values, "-n", cluster.namespace("refusals"))
    [pod] = as_pods(objects)
    del pod["spec"]["securityContext"]
    scaler, monitor = objects.one("ScaledObject"), objects.all("ServiceMonitor")["triton-gateway"]
    scaler["spec"]["minReplicas"] = 1
    monitor["spec"]["endpoints"][0]["interval"] = "soon"
    for wrong, why in (pod, "violates PodSecurity"), (scaler, "unknown field"), (monitor, "match"):
        with pytest.raises(AssertionError, match=why):
            create(cluster, "refusals", [wrong])


def test_releases_share_a_namespace_and_an_upgrade_keeps_the_password(cluster):
    values = {**INSTALLS["tier-with-everything"], "autoscaling": KEDA}
    long, namespace = "x" * 53, cluster.namespace("two")
    install(cluster, namespace, values, long)
    install(cluster, namespace, values, f"{long[:-1]}y")
    install(cluster, namespace, values)
    before = cluster.objects(namespace)
    install(cluster, namespace, values)
    secret = "Secret", "triton-gateway-valkey"
    assert cluster.objects(namespace).content(*secret) == before.content(*secret)
    passwords = [name for name in before.all("Secret") if name.endswith("-valkey")]
    assert len({before.content("Secret", name)["password"] for name in passwords}) == 3
    labels = [pod["metadata"]["labels"] for pod in before.pods().values()]
    for service in before.all("Service").values():
        assert sum(service["spec"]["selector"].items() <= each.items() for each in labels) == 1


def test_an_update_needs_no_spare_gpu(cluster):
    """With the real controllers and scheduler. The test stands in for the node's kubelet."""
    namespace, room = cluster.namespace("gpus"), {"cpu": 64, "memory": "1Ti", "pods": 99}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "two-gpus"}}
    create(cluster, namespace, [node | {"status": {"capacity": room | {"nvidia.com/gpu": 2}}}])
    ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}

    def pods():
        """Starts and ends pods. Returns the tag of each that runs, and those that cannot."""
        found = []
        for name, pod in cluster.objects(namespace, "pods").all("Pod").items():
            if "deletionTimestamp" in pod["metadata"]:
                path = f"/api/v1/namespaces/{namespace}/pods/{name}?gracePeriodSeconds=0"
                cluster.kubectl("delete", f"--raw={path}")
            elif "nodeName" in pod["spec"] and pod["status"]["phase"] == "Pending":
                patch = "patch", "pod", name, "-n", namespace, "--subresource=status"
                cluster.kubectl(*patch, "--patch", json.dumps(ready))
            elif pod["status"]["phase"] == "Running":
                found.append(pod["spec"]["containers"][0]["image"].partition(":")[2])
            elif "Insufficient nvidia.com/gpu" in json.dumps(pod["status"]):
                found.append("no GPU")
        return sorted(found)

    def update(tag, expected, **triton):
        triton |= GPUS | {"repository": {"path": "s3://bucket/models"}}
        install(cluster, namespace, {"image": {"tag": tag}, "triton": triton})
        wait_for(lambda: pods() == expected, every=0.2)

    flags = f"--kubeconfig={cluster.config}", "--leader-elect=false", "--secure-port=0"
    # Those of other checks would take the node's GPUs.
    cluster.kubectl("delete", "deployments", "--all", "--all-namespaces")
    with (
        cluster.running("kube-controller-manager", *flags, "--controllers=deployment,replicaset"),
        cluster.running("kube-scheduler", *flags),
    ):
        update("1", ["1", "1"])
        update("2", ["2", "2"])
        update("3", ["2", "2", "no GPU"], rollingUpdate={"maxUnavailable": 0, "maxSurge": 1})
