"""Writes the files in deploy/ that follow from others: `make render-deploy`.

The chart gets the alert rules and what it must know of the settings. The Kustomize folders are
then rendered from the chart.
"""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from gateway.config.reload import NEED_A_RESTART

DEPLOY = Path(__file__).parent
CHART = DEPLOY / "chart"
_HEADER = "# Written by `make render-deploy` from {}. Do not edit.\n"

# Their users may patch GPUs in, so an update must not wait for a spare one.
_LAYOUT = {
    "triton": {"rollingUpdate": {"maxUnavailable": 1, "maxSurge": 0}},
    "autoscaling": {"mode": "hpa"},
}
_MONITORING = {"monitoring": {"enabled": True}}
# Each file's values, and its template if it has only one.
_MANIFESTS: dict[str, tuple[dict[str, Any], str | None]] = {
    "sidecar/sidecar.yaml": ({**_LAYOUT, "layout": "sidecar"}, None),
    "tier/tier.yaml": (
        {**_LAYOUT, "layout": "tier", "gateway": {"autoscaling": {"enabled": True}}},
        None,
    ),
    "gateway/gateway.yaml": (
        {"layout": "external", "gateway": {"env": [{"name": "GATEWAY_TRITON", "value": ""}]}},
        None,
    ),
    "monitoring/monitors.yaml": (_MONITORING, "monitors.yaml"),
    "monitoring/rules.yaml": (_MONITORING, "rules.yaml"),
}


def names_only(schema: dict[str, Any]) -> dict[str, Any]:
    """The names that a section may hold. The gateway judges the values, and says why it refuses."""
    kept: dict[str, Any] = {}
    for choice in schema, *schema.get("anyOf", ()):
        if names := choice.get("properties"):
            kept["properties"] = {name: names_only(each) for name, each in names.items()}
        if (others := choice.get("additionalProperties")) is False:
            kept["additionalProperties"] = False
        elif isinstance(others, dict) and (others := names_only(others)):
            kept["additionalProperties"] = others
    return kept


def values_schema() -> str:
    schema = json.loads((CHART / "values.schema.json").read_text())
    settings = json.loads((DEPLOY.parent / "docs/config.schema.json").read_text())
    schema["$defs"]["settings"] = names_only(settings)
    # One line for each object or list that holds no other.
    flat = re.compile(r"""(?<=: )[{\[]\n(?:[^{}\[\]"]|"(?:[^"\\]|\\.)*")*[}\]]""")
    return (
        flat.sub(lambda part: json.dumps(json.loads(part[0])), json.dumps(schema, indent=2)) + "\n"
    )


def manifest(values: dict[str, Any], template: str | None) -> str:
    command = ["helm", "template", "triton-gateway", str(CHART), "--values=-"]
    command += [f"--show-only=templates/{template}"] if template else []
    given = json.dumps({**values, "standalone": True})
    text = subprocess.run(
        command, input=given, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    # In an order and a spacing that do not depend on Helm's release.
    parts = re.split(r"^---\n", re.sub(r"^(# Source: .*|\s*)\n", "", text, flags=re.M), flags=re.M)
    named = {(o["kind"], o["metadata"]["name"]): p for p in parts if (o := yaml.safe_load(p))}
    return "---\n".join(named[key] for key in sorted(named))


def files() -> Iterator[tuple[Path, str]]:
    """The chart's come first, since the others are rendered from what is on disk."""
    alerts = (DEPLOY / "prometheus/alerts.yml").read_text()
    yield CHART / "files/alerts.yml", _HEADER.format("deploy/prometheus/alerts.yml") + alerts
    restart = yaml.safe_dump(list(NEED_A_RESTART))
    yield CHART / "files/need-a-restart.yaml", _HEADER.format("gateway/config/reload.py") + restart
    yield CHART / "values.schema.json", values_schema()
    for name, recipe in _MANIFESTS.items():
        yield DEPLOY / "kubernetes" / name, _HEADER.format("deploy/chart") + manifest(*recipe)


if __name__ == "__main__":
    for path, text in files():
        path.write_text(text)
