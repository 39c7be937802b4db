import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from gateway.coordinator.scrape import Collector
from gateway.coordinator.totals import COUNTS
from gateway.health.published import HEALTH, REPLICA_HEALTH, ReplicaVerdict
from gateway.health.state import ModelHealth
from gateway.telemetry.metrics import Counter, Gauge, Histogram, Metrics
from gateway.telemetry.reports import FAILING_LOOPS
from tests.rollouts.rig import board_with_a_rollback
from tests.support import repository as models
from tests.support.metrics import documented_metrics
from tests.support.servers import Gateway, Triton, free_port, wait_for

FRESH = {"Connection": "close"}  # so that requests spread over the workers
TRACE, PARENT = "ab" * 16, "cd" * 8


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    sources = {"puppet": models.puppet(), "parameters": models.PARAMETERS}
    forward = "--grpc-header-forward-pattern=traceparent|tracestate|x-request-id"
    with Triton(tmp_path_factory.mktemp("triton"), sources, forward) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), triton, workers=2) as server:
        wait_for(lambda: server.metric("workers") == 2)
        yield server


def test_the_table_in_the_docs_is_what_a_gateway_exports():
    metrics, board = Metrics(), board_with_a_rollback()
    for each in (*metrics.all(Counter), *metrics.all(Histogram)):
        amounts = (0,) * (len(each.bounds) + 2) if isinstance(each, Histogram) else (0,)
        board.put(COUNTS, (each.name, each.labels), amounts)
    gauges = {(each.name, each.labels): (0,) for each in metrics.all(Gauge)}
    board.put(HEALTH, ("a:1", "m/1"), ModelHealth(odd := 'a "b"\\\n', "1", None))
    board.put(REPLICA_HEALTH, "a:1", ReplicaVerdict(True, "", "", 0))
    board.set(FAILING_LOOPS, {"poll": None})
    text = Collector(metrics, board, [gauges]).text().decode()
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    assert samples[-1].labels["model"] == odd
    names = re.findall(r"^# TYPE (\S+)", text, re.MULTILINE)  # the parser drops `_total`
    exported = {
        name: (family.type, {label for s in family.samples for label in s.labels} - {"le"})
        for name, family in zip(names, text_string_to_metric_families(text), strict=True)
    }
    assert exported == documented_metrics()


def test_a_misspelt_metric_or_label_is_not_read_as_zero(gateway):
    assert gateway.metric("retries_total", model="puppet") == 0  # it has no series yet
    for name in ("retry_total", "retries", "retries_total_count", "probe_duration_seconds"):
        with pytest.raises(LookupError, match=name):
            gateway.metric(name)
    for label in ("modle", "code", "le"):
        with pytest.raises(LookupError, match=label):
            gateway.metric("retries_total", **{label: "puppet"})


def test_counts_are_summed_over_workers_and_outlive_one(gateway):
    for _ in range(20):
        assert gateway.infer("puppet", {"X": [1]}, FRESH).status_code == 200
    wait_for(lambda: gateway.metric("stage_duration_seconds_count", stage="triton") == 20)
    before = {worker.pid for worker in gateway.workers()}
    gateway.workers()[0].kill()
    wait_for(lambda: len({worker.pid for worker in gateway.workers()} - before) == 1)
    wait_for(lambda: gateway.metric("workers") == 2)
    gateway.http.headers.update(FRESH)
    for _ in range(5):
        assert gateway.metric("requests_total", model="puppet", code="ok") == 20
    assert gateway.metric("stage_duration_seconds_count", model="puppet", stage="triton") == 20
    assert gateway.metric("model_health", model="puppet", state="healthy") == 1
    assert gateway.metric("build_info") == 1
    assert gateway.metric("probe_duration_seconds_count") > 0


@pytest.mark.slow
def test_unknown_names_become_neither_labels_nor_a_flood_of_lines(gateway):
    for index in range(60):
        gateway.infer(f"made-up-{index}", headers=FRESH)
        gateway.infer("puppet", {"X": ["private-value"]}, FRESH)
    assert "made-up" not in gateway.http.get("/metrics").text
    assert gateway.metric("requests_total", code="not_found") == 60
    assert "private-value" not in gateway.log()
    assert any(line.get("similar_skipped") for line in gateway.log_lines())


def test_a_models_traceback_goes_to_the_log_under_the_request_id(gateway):
    gateway.infer("puppet", {"X": [1]}, {"X-Request-Id": "r7"}, parameters={"fail": "broken"})
    lines = [json.loads(line) for line in gateway.log().splitlines()]
    (line,) = [line for line in lines if line.get("request_id") == "r7"]
    assert line["code"] == "model_error" and "model.py" in line["error"]


def seen_by_triton(gateway):
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "X-Request-Id": "r8"}
    headers["tracestate"] = "a=1,b=2"
    return json.loads(
        gateway.infer("parameters", headers=headers, id="own").json()["outputs"]["PARAMETERS"][0]
    )


def test_traceparent_and_the_request_id_reach_triton(gateway):
    seen = seen_by_triton(gateway)
    assert (seen["traceparent"], seen["x-request-id"]) == (f"00-{TRACE}-{PARENT}-01", "r8")
    assert seen["tracestate"] == "a=1,b=2"


@pytest.fixture
def collector():
    spans = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.update({span.name: span for span in resource.scope_spans[0].spans})
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


@pytest.mark.slow
def test_a_request_is_a_span_with_its_stages_and_metrics_can_move(triton, collector, tmp_path):
    (url, spans), port = collector, free_port()
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url}
    with Gateway(tmp_path, triton, env=env, metrics={"port": port}) as gateway:
        seen = seen_by_triton(gateway)
        assert gateway.http.get("/metrics").status_code == 404
        assert 'code="ok"' in httpx.get(f"http://127.0.0.1:{port}/metrics").text
    root = spans.pop("POST /infer")
    assert (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE, PARENT)
    assert seen["tracestate"] == root.trace_state == "a=1,b=2"
    assert seen["traceparent"].startswith(f"00-{TRACE}-{root.span_id.hex()}-")
    assert spans.keys() == {"upload", "decode", "queue", "triton", "encode"}
    assert {span.parent_span_id for span in spans.values()} == {root.span_id}
    found = {each.key: each.value.string_value for each in root.attributes}
    assert (found["url.path"], found["url.scheme"]) == ("/infer", "http")
    assert "error.type" not in found
