"""What the tools can judge with no server running."""

import re
import shutil
import tomllib

import yaml

from deploy import render
from tests.deploy.chart import CHART, parse
from tests.deploy.stack import ROOT, run


def test_the_workflows_pass_actionlint():
    run("actionlint", ".github/workflows/ci.yml", ".github/workflows/publish.yml")


def test_the_workflows_package_step_makes_a_chart_with_the_published_images(tmp_path):
    steps = yaml.safe_load((ROOT / ".github/workflows/publish.yml").read_text())["jobs"]["publish"]
    [script] = [step["run"] for step in steps["steps"] if "helm package" in step.get("run", "")]
    shutil.copytree(ROOT / CHART, tmp_path / CHART)
    run("bash", "-ec", f"REGISTRY=ghcr.io/owner\n{script}", cwd=tmp_path)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    objects = parse(run("helm", "template", tmp_path / f"dist/triton-gateway-{version}.tgz"))
    for container, name in ("gateway", "triton-gateway"), ("triton", "triton-gateway-triton"):
        assert objects.container(container)[2]["image"] == f"ghcr.io/owner/{name}:{version}"


def test_the_rendered_files_are_not_stale():
    stale = [str(path) for path, text in render.files() if path.read_text() != text]
    assert stale == [], "run `make render-deploy`"


def test_the_scripts_pass_shellcheck():
    scripts = "deploy/check", "deploy/tools.sh", f"{CHART}/files/start-triton"
    run("shellcheck", *scripts, "tests/images/check-compose", "tests/images/private-podman")


def test_the_prometheus_config_is_valid():
    run("promtool", "check", "config", "deploy/prometheus/prometheus.yml")


def test_alerts_fire_when_they_should_and_only_then():
    run("promtool", "test", "rules", "tests/deploy/alerts.yml")


def test_every_alert_has_a_firing_case_a_quiet_case_and_advice():
    alerts = re.findall(r"alert: (\w+)", (ROOT / "deploy/prometheus/alerts.yml").read_text())
    tests = yaml.safe_load((ROOT / "tests/deploy/alerts.yml").read_text())["tests"]
    cases = {(c["alertname"], "exp_alerts" in c) for t in tests for c in t["alert_rule_test"]}
    assert cases == {(alert, fires) for alert in alerts for fires in (True, False)}
    manual = (ROOT / "docs/operations.md").read_text()
    assert re.findall(r"^### (Gateway\w+)", manual, re.MULTILINE) == alerts
