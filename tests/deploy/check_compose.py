"""The compose stack, run from what the Dockerfile installs, under a real Prometheus."""

import json
import re
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml
from tritonclient.grpc import InferenceServerClient

from gateway.telemetry.metrics import Metric, Metrics
from tests.deploy import images
from tests.deploy.chart import PROGRAMS
from tests.deploy.stack import (
    GPU,
    HTTP,
    ROOT,
    ComposeService,
    compose_services,
    new_address,
    readdress,
    run,
)
from tests.docs.reader import blocks
from tests.support.servers import wait_for

pytestmark = pytest.mark.timeout(900)  # the first check installs both images' packages

LARGE = {"model": "audio_segments", "inputs": {"AUDIO": [0.5] * 100_000, "SAMPLE_RATE": 16_000}}
MERGED = {"model": "embed", "inputs": {"TEXT": ["a cat"]}}
# /metrics names these only after a fault, a load, or a request that has tokens.
NOT_IN_THE_DEMO = {
    f"gateway_{x}_total" for x in ("shed", "retries", "ejections", "dropped_replies")
}
NOT_IN_THE_DEMO |= {f"gateway_{x}_total" for x in ("model_loads", "model_unloads", "tenant_tokens")}
NOT_IN_THE_DEMO |= {"gateway_loop_failures_total", "gateway_first_token_seconds"}
NOT_IN_THE_DEMO |= {"gateway_captured_total", "gateway_rollout_compared_total"}
OF_A_ROLLOUT = (
    "state",
    "weight",
    "rolled_back",
    "requests",
    "errors",
    "latency_seconds",
    "agreement",
)
OF_THE_COORDINATOR = {"gateway_loop_failing", *(f"gateway_rollout_{x}" for x in OF_A_ROLLOUT)}
NOT_IN_THE_DEMO |= OF_THE_COORDINATOR


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folders = {target: tmp_path_factory.mktemp(target) for target in ("gateway", "triton")}
    with ThreadPoolExecutor() as pool:
        yield dict(zip(folders, pool.map(images.install, folders, folders.values()), strict=True))
    for folder in folders.values():
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def stack(programs, tmp_path_factory):
    folder, services = tmp_path_factory.mktemp("stack"), compose_services()
    hosts = {name: new_address() for name in services}
    mount = services["prometheus"]["volumes"][0]
    mount["source"] = shutil.copytree(mount["source"], folder / "config")
    config = folder / "config/prometheus.yml"
    config.write_text(readdress(config.read_text(), "", hosts))
    services["prometheus"]["command"].insert(0, "prometheus")  # the image's entrypoint
    services["gateway"]["environment"]["GATEWAY_MODELS__EMBED__MERGE"] = "true"  # as the docs say
    with ExitStack() as running:
        started = {}
        for name in ("triton", "gateway", "prometheus"):
            assert set(services[name].get("depends_on", ())) <= set(started)
            service = ComposeService(
                folder, name, services[name], hosts, programs.get(name, folder)
            )
            assert not service.healthy()
            started[name] = running.enter_context(service)
        assert HTTP.post(f"http://{hosts['gateway']}:8080/infer", json=LARGE).is_success
        assert HTTP.post(f"http://{hosts['gateway']}:8080/infer", json=MERGED).is_success
        yield started


def metrics(stack):
    return HTTP.get(f"http://{stack['gateway'].address}:8082/metrics").text


def ask_prometheus(stack, path, **query):
    reply = HTTP.get(f"http://{stack['prometheus'].address}:9090/api/v1/{path}", params=query)
    assert reply.is_success, reply.text
    return reply.json()["data"]


def shipped_queries():
    dashboard = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
    for panel in dashboard["panels"]:
        yield from (t["expr"].replace("$__rate_interval", "1m") for t in panel.get("targets", ()))
    for group in yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]:
        yield from (rule["expr"] for rule in group["rules"])


@pytest.mark.parametrize("options", [(), GPU], ids=["default", "gpu"])
def test_ports_stay_on_loopback_and_mounted_files_exist(options, tmp_path):
    services = compose_services(*options, "--profile=grafana", MODEL_REPOSITORY=str(tmp_path))
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    metrics_port = int(services["gateway"]["environment"]["GATEWAY_METRICS__PORT"])
    assert metrics_port not in [port["target"] for port in ports]
    binds = [v for s in services.values() for v in s["volumes"] if v["type"] == "bind"]
    assert [v for v in binds if not (ROOT / v["source"]).exists()] == []
    triton, gateway = services["triton"], services["gateway"]
    assert triton["user"] == gateway["user"] == dict(images.instructions("gateway"))["USER"]
    assert gateway["volumes"][0] in triton["volumes"]
    assert ("build" in triton) != ("image" in triton)


def test_the_guides_keys_file_is_mounted_and_another_user_may_read_it(tmp_path):
    texts = [text for _, text in blocks("deployment.md")]
    [override] = [text for text in texts if text.startswith("# docker-compose.override.yml")]
    (tmp_path / "docker-compose.override.yml").write_text(override)
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)
    commands = texts[texts.index(override) - 1].replace(".venv/bin/", f"PATH={PROGRAMS!r} ")
    run("bash", "-ec", commands, cwd=tmp_path)
    gateway = compose_services("--project-directory", tmp_path)["gateway"]
    mounts = {each["target"]: each["source"] for each in gateway["volumes"]}
    keys = tmp_path / mounts[gateway["environment"]["GATEWAY_AUTH__API_KEYS_FILE"]]
    assert keys.stat().st_mode & stat.S_IROTH and "/dev/shm" in mounts
    assert (tmp_path / "compose.key").read_text().strip() not in keys.read_text()


def test_only_the_gateway_and_prometheus_can_reach_triton():
    services = compose_services("--profile=grafana", "--profile=valkey")
    networks = services["triton"]["networks"].keys()
    beside = {name for name, service in services.items() if service["networks"].keys() & networks}
    assert beside == {"triton", "gateway", "prometheus"}
    assert "ports" not in services["triton"] and "ports" not in services["valkey"]


@pytest.mark.parametrize("name", ["GATEWAY_STORE", "GATEWAY_RATE_LIMIT_STORE"])
def test_valkey_is_off_until_it_is_asked_for(name):
    services = compose_services()
    assert "valkey" not in services
    assert not services["gateway"]["environment"][name]
    services = compose_services("--profile=valkey", **{name: "redis://valkey:6379"})
    assert services["gateway"]["environment"][name] == "redis://valkey:6379"
    assert services["valkey"]["networks"].keys() <= services["gateway"]["networks"].keys()


def test_the_gateways_image_has_the_extras(programs):
    run(
        programs["gateway"] / "python", "-c", "import jinja2, jwt, opentelemetry, redis, tokenizers"
    )


def test_the_published_grpc_port_serves(stack):
    [_, port] = compose_services()["gateway"]["ports"]
    with InferenceServerClient(f"{stack['gateway'].address}:{port['target']}") as client:
        assert client.is_model_ready("spell")


def test_the_gpu_file_keeps_downloads_and_tritons_guard(tmp_path):
    triton = compose_services(*GPU, MODEL_REPOSITORY=str(tmp_path))["triton"]
    kept = [volume["target"] for volume in triton["volumes"] if volume["source"] == "weights"]
    for name in "HF_HOME", "XDG_CACHE_HOME":
        assert triton["environment"][name].startswith(tuple(kept))
    assert "prefix-name=triton_python_backend_shm_region_" in " ".join(triton["command"])


@pytest.mark.parametrize(
    ("variables", "image"),
    [
        ({"TRITON_VERSION": "26.04"}, "nvcr.io/nvidia/tritonserver:26.04-py3"),
        ({"TRITON_VERSION": "26.04", "TRITON_IMAGE": "own/vllm:1"}, "own/vllm:1"),
    ],
)
def test_the_gpu_file_takes_a_release_or_an_image(variables, image):
    assert compose_services(*GPU, MODEL_REPOSITORY="/m", **variables)["triton"]["image"] == image


def test_a_large_tensor_goes_through_shared_memory(stack):
    assert 'gateway_shm_requests_total{model="audio_segments"}' in metrics(stack)


def test_the_published_port_has_no_metrics(stack):
    assert HTTP.get(f"http://{stack['gateway'].address}:8080/metrics").status_code == 404


def test_live_metrics_pass_promtool(stack):
    run("promtool", "check", "metrics", input=metrics(stack))


def test_prometheus_scrapes_both_and_loads_the_alerts(stack):
    wait_for(lambda: len(ask_prometheus(stack, "query", query="up == 1")["result"]) == 2)
    assert ask_prometheus(stack, "rules")["groups"][0]["name"] == "triton-gateway"


def test_queries_and_docs_name_metrics_that_exist(stack):
    def scraped():
        return set(ask_prometheus(stack, "label/__name__/values"))

    wait_for(lambda: {"gateway_shm_requests_total", "nv_inference_count"} <= scraped())
    wait_for(lambda: "gateway_replicas_wanted" in scraped())
    assert {metric.name for metric in Metrics().all(Metric)} >= NOT_IN_THE_DEMO - OF_THE_COORDINATOR
    known = scraped() | NOT_IN_THE_DEMO
    queries = list(shipped_queries())
    assert queries
    for query in queries:
        ask_prometheus(stack, "query", query=query)
        assert set(re.findall(r"\b(?:gateway|nv)_\w+", query)) <= known, query

    served = set(re.findall(r"# TYPE (gateway_\w+)", metrics(stack))) | NOT_IN_THE_DEMO
    manual = (ROOT / "docs/operations.md").read_text()
    assert set(re.findall(r"^\| `(gateway_\w+)`", manual, re.MULTILINE)) == served


def test_services_stop_cleanly_and_the_gateway_finds_triton_again(stack):
    assert stack["triton"].stop() == 0
    wait_for(lambda: not stack["gateway"].healthy())
    stack["triton"].start()
    wait_for(stack["gateway"].healthy)
    assert stack["gateway"].stop() == 0
    stack["gateway"].start()
