"""What the tools can judge with no server running."""

import re

import yaml

from tests.deploy.stack import ROOT, run


def test_the_workflow_passes_actionlint():
    run("actionlint", ".github/workflows/ci.yml")


def test_the_check_script_passes_shellcheck():
    run("shellcheck", "deploy/check")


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
