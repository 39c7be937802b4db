import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.collector import collector
from tests.compatibility.record import assert_holds, read
from tests.support.servers import Gateway

RELEASED = read("telemetry")
SAMPLED = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}


@pytest.fixture(scope="module")
def samples(aftermath):
    """By the name in the scrape; the parser would add a `_total` that is missing."""
    names = re.findall(r"^# TYPE (\S+)", aftermath.metrics, re.MULTILINE)
    families = text_string_to_metric_families(aftermath.metrics)
    return {name: family.samples for name, family in zip(names, families, strict=True)}


@pytest.mark.parametrize("name", RELEASED["metrics"])
def test_metric(aftermath, samples, name):
    kind, labels = RELEASED["metrics"][name]
    assert f"# TYPE {name} {kind}" in aftermath.metrics.splitlines()
    assert {tuple(sorted(s.labels.keys() - {"le"})) for s in samples[name]} == {tuple(labels)}
    values = RELEASED["label_values"].get(name, {})
    if kind == "histogram":
        values = {**values, "le": RELEASED["buckets"]}
    for label, released in values.items():
        assert set(released) <= {sample.labels.get(label) for sample in samples[name]}


def test_log_fields(aftermath):
    for line in aftermath.log:
        assert_holds(line, RELEASED["every_log_line"])
    for line in RELEASED["log_lines"]:
        assert_holds(aftermath.log, [line])


def test_spans(aftermath):
    for span in RELEASED["spans"]:
        assert_holds(aftermath.spans, [span])


def test_the_console_exporter_the_service_name_and_the_sampler(triton, tmp_path):
    env = {
        "OTEL_TRACES_EXPORTER": "console",
        "OTEL_SERVICE_NAME": "own-name",
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0",
    }
    with Gateway(tmp_path, triton, env=env) as gateway:
        gateway.infer("parameters", headers={"X-Request-Id": "kept", **SAMPLED})
        gateway.infer("parameters", headers={"X-Request-Id": "dropped"})
    assert '"service.name": "own-name"' in gateway.log()
    assert re.findall(r'"gateway.request_id": "(\w+)"', gateway.log()) == ["kept"]


@pytest.mark.parametrize(("exporter", "exports"), [("otlp", True), ("none", False)])
def test_the_other_exporters(triton, tmp_path, exporter, exports):
    with collector() as (url, spans):
        env = {"OTEL_TRACES_EXPORTER": exporter, "OTEL_EXPORTER_OTLP_ENDPOINT": url}
        with Gateway(tmp_path, triton, env=env) as gateway:
            gateway.infer("parameters")
    assert bool(spans) == exports
