"""What the chart renders, and what it refuses."""

import re
from decimal import Decimal

import pytest
import yaml

from gateway.tenants.claims import ClaimRules
from tests.deploy.chart import CHART, kustomize, render
from tests.deploy.stack import ROOT, run
from tests.support.settings import load_settings

NUMBERS = """
timeout_ms: 2000000
max_timeout_ms: 1099511627775
workers: 4
limits: {max_body_bytes: 10000000000, max_queued_bytes: 1.5GiB, max_json_values: 1e7}
shm: {file_mode: "0600", min_bytes: 128Ki, max_bytes: 2_000_000_000, mode: off}
shutdown: {delay_ms: 0, timeout_ms: 1200000}
tenants: {default: {share: 0.001, requests_per_second: 1234567.5}}
aliases: {"2024": [{model: "1.10", version: 20240101, weight: 0.1}]}
models:
  "007":
    prompt: "query: {{ .Release.Name }} <é>\\n"
    probe:
      tolerance: 0.0000001
      parameters: {seed: 4294967297, top_p: 0.30000000000000004, tag: "010"}
      outputs: {"Y": [9007199254740991, -0.000001, "9007199254740993"]}
"""
KEDA = {"mode": "keda", "keda": {"prometheus": "http://prometheus:9090"}}
OIDC = {"auth": {"oidc": {"issuer": "https://login.example.com", "audience": "triton"}}}
TEAMS = {
    "search": {"claims": {"groups": "search"}},
    "default": {"share": 2},
    "no": {"claims": {"groups": "no", "level": "010"}},
    "admins": {"claims": {"groups": "admins"}, "admin": True},
}


def in_values(config):
    return "config:" + config.replace("\n", "\n  ")


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    """The settings that the gateway's container would have."""

    def load(objects):
        mounts = objects.mount("gateway", tmp_path)
        with monkeypatch.context() as patch:
            for name, value in objects.variables("gateway").items():
                patch.setenv(name, value.replace("/etc/triton-gateway", str(*mounts.values())))
            settings, warnings = load_settings()
        assert warnings == []
        return settings

    return load


def test_helm_lint_passes():
    run("helm", "lint", "--strict", CHART)


@pytest.mark.parametrize("mode", ["0600", '"0660"', "0666"])
def test_numbers_survive_helm(loaded, tmp_path, mode):
    config = NUMBERS.replace('"0600"', mode)
    (tmp_path / "own.yaml").write_text(config)
    direct = load_settings(config_file=tmp_path / "own.yaml")[0]
    objects = render("layout: tier\n" + in_values(config))
    through_helm = loaded(objects)
    for name in yaml.safe_load(config):
        if name != "models":
            assert getattr(through_helm, name) == getattr(direct, name)
    ours, theirs = (each.models["007"].model_dump() for each in (through_helm, direct))
    for model in ours, theirs:  # a tensor's datatype decides how these are read
        model["probe"]["outputs"] = list(map(Decimal, map(str, model["probe"]["outputs"]["Y"])))
    assert ours == theirs
    assert through_helm.shm.file_mode == int(mode.strip('"'), 8)
    assert objects.container("gateway")[1]["terminationGracePeriodSeconds"] == 1240


def test_numbers_survive_the_command_line(loaded):
    given = "config.limits.max_body_bytes=9007199254740993,config.shm.file_mode=0660"
    objects = render({}, "--set", f"{given},config.tenants.default.share=0.25")
    settings = loaded(objects)
    assert settings.limits.max_body_bytes == 9007199254740993
    assert (settings.shm.file_mode, settings.tenants["default"].share) == (0o660, 0.25)


def test_a_config_file_arrives_unchanged(loaded, tmp_path):
    text = "\ufeff---\r\nworkers: 010 # {{ x }}\r\nmodels: {m: {probe: {outputs: {Y: 1.10}}}}\r\n"
    (tmp_path / "own.yaml").write_bytes(text.encode())
    objects = render({}, f"--set-file=config={tmp_path}/own.yaml")
    assert objects.one("ConfigMap")["data"] == {"gateway.yaml": text}
    assert loaded(objects).workers == 10


@pytest.mark.parametrize("order", [["search", "no", "admins"], ["no", "admins", "search"]])
@pytest.mark.parametrize("form", ["map", "text"])
def test_a_token_goes_to_the_tenant_that_was_put_first(loaded, order, form):
    config = OIDC | {"tenants": TEAMS, "models": {"m": {"prompt": "a\n\n"}}}
    values = {"config": config, "tenantOrder": order}
    if form == "text":
        config["tenants"] = {name: TEAMS[name] for name in [*order, "default"]}
        values = {"config": yaml.safe_dump(config, sort_keys=False)}
    settings = loaded(render(values))
    assert list(settings.tenants) == [*order, "default"]
    assert ClaimRules(settings.tenants).tenant_of({"groups": order, "level": "010"}) == order[0]
    assert settings.models["m"].prompt == "a\n\n"


def test_the_kubelet_opens_the_keys_to_the_pods_group_and_leaves_the_models_alone():
    triton = {"repository": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}}}
    values = {"config": {"auth": {"api_keys_file": "k"}}, "keys": {"secrets": ["k"]}}
    pod = render(values | {"triton": triton}).container("gateway")[1]
    volumes = {each["name"]: each for each in pod["volumes"]}
    assert volumes["gateway-config"]["projected"]["defaultMode"] == 0o440
    assert pod["securityContext"]["fsGroup"] == pod["securityContext"]["runAsGroup"]
    assert volumes["models"]["persistentVolumeClaim"] == {"claimName": "models", "readOnly": True}


def test_keda_waits_its_time_before_the_first_stop_too():
    values = {"layout": "tier", "autoscaling": {**KEDA, "minReplicas": 0}}
    spec = render(values, "--set=autoscaling.keda.idleSeconds=2000000").one("ScaledObject")["spec"]
    assert spec["initialCooldownPeriod"] == spec["cooldownPeriod"] == 2_000_000


@pytest.mark.parametrize("release", ["ml.prod", "2024-models"])
def test_a_release_whose_name_no_service_can_have_needs_another(release):
    with pytest.raises(AssertionError, match="set fullnameOverride"):
        render(release=release)
    assert "ml" in render({"fullnameOverride": "ml"}, release=release).all("Service")


def test_the_config_overrides_the_charts_defaults(loaded):
    config = {"health": {"required_models": []}, "shm": {"mode": "auto"}}
    own, default = (loaded(render({"layout": "tier", "config": each})) for each in (config, None))
    assert (own.health.required_models, own.shm.mode, own.workers) == ([], "auto", 2)
    assert (default.health.required_models, default.shm.mode) == ("any", "off")
    assert default.triton == ["triton-gateway-triton:8001"]


def test_only_a_setting_that_needs_a_restart_replaces_the_pods():
    first = render({"config": {"timeout_ms": 1000}}).pods()
    assert render({"config": {"models": {"m": {"retry": False}}}}).pods() == first
    assert render({"config": {"timeout_ms": 1000, "log": {"format": "text"}}}).pods() != first


def test_valkeys_password_is_only_in_its_secret(loaded):
    objects = render({"layout": "tier", "valkey": {"enabled": True}, "config": {"workers": 1}})
    password = objects.content("Secret", "triton-gateway-valkey")["password"]
    assert len(password) == 32 and password not in str(objects)
    assert loaded(objects).store == f"redis://:{password}@triton-gateway-valkey:6379"
    assert not render({"valkey": {"enabled": True, "existingSecret": "own"}}).all("Secret")


def test_a_first_load_has_its_time():
    objects = render({"layout": "tier", "triton": {"startupSeconds": 7200}})
    probe = objects.container("triton")[2]["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] == 7200
    for each in objects.all("Deployment").values():
        assert each["spec"]["progressDeadlineSeconds"] > 7200


@pytest.mark.parametrize("layout", ["sidecar", "tier"])
@pytest.mark.parametrize("scaling", [KEDA, {"mode": "hpa"}], ids=["keda", "hpa"])
def test_the_autoscaler_alone_sets_the_number_of_tritons(layout, scaling):
    objects = render(
        {"layout": layout, "autoscaling": scaling}, "--set=autoscaling.utilization=0.55"
    )
    owner = objects.container("triton")[0]
    [scaler] = (objects.all("ScaledObject") | objects.all("HorizontalPodAutoscaler")).values()
    assert scaler["spec"]["scaleTargetRef"]["name"] == owner
    assert "replicas" not in objects.all("Deployment")[owner]["spec"]
    assert re.search(r"'threshold': '0.55'|'averageValue': '550m'", str(scaler))
    assert "GATEWAY_SCALE_TO_ZERO" not in objects.variables("gateway")


def test_a_releases_alerts_see_only_its_own_gateways(tmp_path):
    source = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert kustomize("monitoring").one("PrometheusRule")["spec"] == source
    rules = render({"monitoring": {"enabled": True}}, "-n", "ml").one("PrometheusRule")["spec"]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rules))
    run("promtool", "check", "rules", tmp_path / "rules.yml")
    own = '{namespace="ml",service="triton-gateway-metrics"'
    for rule, original in zip(
        rules["groups"][0]["rules"], source["groups"][0]["rules"], strict=True
    ):
        assert rule["expr"].count(own) == len(re.findall(r"gateway_\w+|\bup\b", original["expr"]))
        assert rule["expr"].replace(f"{own}}}", "").replace(f"{own},", "{") == original["expr"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"layuot": "tier"}, "layuot"),
        ({"image": {"tag": 1.10}}, "tag"),
        ({"config": {"tenants": {"a": {"shaer": 1}}}}, "shaer"),
        ({"config": "a: b: c"}, "not a map of settings"),
        (in_values("\nmodels: {m: {probe: {inputs: {X: [9007199254740993]}}}}"), "rounded"),
        (in_values("\nmodels: {m: {probe: {outputs: {Y: 1}}}}"), "put it in quotes"),
        ({"config": {"tenants": TEAMS}}, "(admins, no, search) in tenantOrder"),
        ({"config": {"tenants": TEAMS}, "tenantOrder": ["search", "no"]}, "in tenantOrder"),
        ({"config": {"tenants": TEAMS}, "tenantOrder": ["serach", "no", "admins"]}, "exactly"),
        ({"config": OIDC, "tenantOrder": ["search"]}, "(none) in tenantOrder"),
        ({"config": "workers: 1", "tenantOrder": ["search"]}, "text keeps its own order"),
        (in_values("\ntenants: {a: {claims: {country: NO}}}"), "claims.country"),
        (in_values("\ntenants: {a: {claims: {level: 010}}}"), "claims.level"),
        ({"config": {"port": 9000}}, "config.port must be 8080"),
        ({"gateway": {"env": [{"name": "GATEWAY_PORT", "value": "1"}]}}, "follow GATEWAY_PORT"),
        ({"gateway": {"env": [{"name": "GATEWAY_TLS__CERT_FILE", "value": "a"}]}}, "use config"),
        ({"config": {"triton": "a:1"}}, "layout=external"),
        ({"layout": "external"}, "config.triton"),
        ({"config": "capture: {dir: /capture}"}, "on no volume"),
        ({"config": {"triton_metadata": {"a": "hunter2"}}}, "would be in a ConfigMap"),
        ({"config": {"store": "redis://:hunter2@a"}}, "would be in a ConfigMap"),
        ({"config": "rate_limit_store: redis://a?password=hunter2"}, "would be in a ConfigMap"),
        ({"config": {"auth": {"api_keys_file": "k"}}, "files": {"k": "hunter2"}}, "ConfigMap"),
        ({"config": {"auth": {"api_keys_file": "k"}}}, "keys.secrets"),
        ({"keys": {"secrets": ["k"]}}, "everyone would be let in"),
        ({"config": {"tenants": {"default": {"admin": True}}}}, "everyone would be an admin"),
        ({"service": {"type": "LoadBalancer"}}, "open the models to everyone"),
        ({"config": {"store": "redis://a"}, "valkey": {"enabled": True}}, "keep one"),
        ({"config": "rollouts: {a: {from: {model: a}, to: {model: b}}}"}, "needs a store"),
        ({"layout": "tier", "config": {"loading": {"on_demand": True}}}, "evict each other's"),
        (
            {
                "config": yaml.safe_dump(OIDC | {"tenants": {"ops": {"admin": True}}}),
                "triton": {"args": ["--model-control-mode=explicit"]},
            },
            "only one gateway knows",
        ),
        ({"triton": {"gpus": 1}}, "uses no GPU"),
        ({"triton": {"image": "a"}}, "needs your models"),
        ({"autoscaling": {**KEDA, "minReplicas": 0}}, "no gateway to see a request"),
        ({"layout": "tier", "autoscaling": {"mode": "hpa", "minReplicas": 0}}, "mode=keda"),
        ({"autoscaling": {**KEDA, "maxReplicas": 1}}, "above autoscaling.maxReplicas"),
        ({"autoscaling": {"mode": "keda"}}, "autoscaling.keda.prometheus"),
        ({"gateway": {"autoscaling": {"enabled": True}}}, "scale with their Tritons"),
        (
            {"layout": "tier", "gateway": {"replicas": 9, "autoscaling": {"enabled": True}}},
            "above gateway.autoscaling.maxReplicas",
        ),
    ],
)
def test_refusals(values, message):
    with pytest.raises(AssertionError, match=re.escape(message)) as refusal:
        render(values)
    assert "hunter2" not in str(refusal.value)
