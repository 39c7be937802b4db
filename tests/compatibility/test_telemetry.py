import re

import pytest

from tests.compatibility.checks import check_metric
from tests.compatibility.collector import collector
from tests.compatibility.record import assert_holds, read
from tests.support.servers import Gateway

pytestmark = pytest.mark.slow

RELEASED = read("telemetry")
SAMPLED = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}


@pytest.mark.parametrize("name", RELEASED["metrics"])
def test_metric(aftermath, name):
    check_metric(aftermath.metrics, RELEASED, name)


def test_log_fields(aftermath):
    for line in aftermath.log:
        assert_holds(line, RELEASED["every_log_line"])
    assert set().union(*aftermath.log) <= set(read("names")["log fields"])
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
