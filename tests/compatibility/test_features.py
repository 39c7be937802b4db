"""The entries of released/features.yaml, on one gateway that has every feature switched on."""

import re

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.compatibility.checks import cases, check_metric, check_route
from tests.compatibility.collector import collector
from tests.compatibility.record import assert_holds, fields_of, read
from tests.frontends.openai.setting import MODELS
from tests.support import repository as models
from tests.support.metrics import documented_metrics
from tests.support.servers import FEW_THREADS, Gateway, Triton, free_port, wait_for
from tests.tenants.teams import as_tenant, with_keys
from tests.tenants.tokens import AUDIENCE, ISSUER, Signer, bearer, key_set

pytestmark = pytest.mark.slow

RELEASED, NAMES = read("features"), read("names")
SIGNER = Signer()
ADMIN = as_tenant("ops")


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    sources = {name: MODELS[name] for name in ("embed", "pairs", "vllm")}
    sources["puppet"] = models.puppet()
    flags = FEW_THREADS, "--model-control-mode=explicit", *(f"--load-model={n}" for n in sources)
    with Triton(
        tmp_path_factory.mktemp("triton"), sources | {"cold": models.puppet()}, *flags
    ) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    folder, grpc_port = tmp_path_factory.mktemp("gateway"), free_port()
    (folder / "chat.jinja").write_text("{{ messages[-1].content }}{{ tools and end }}")
    (folder / "jwks").write_bytes(key_set(SIGNER))
    settings = {
        "auth": {"oidc": {"issuer": ISSUER, "audience": AUDIENCE, "jwks_file": "jwks"}},
        "tenants": with_keys(folder, ops={"admin": True}, slow={"requests_per_second": 0.001}),
        "aliases": {"rolled": "puppet", "dangling": "nothing"},
        "store": "store",
        "rollouts": {"next": {"from": "puppet", "to": "cold"}},
        "models": {
            "embed": {"merge": True},
            "vllm": {"chat_template": "chat.jinja", "tools": "hermes"},
            "puppet": {"capture": 1},
        },
        "capture": {"dir": "capture"},
    }
    with Gateway(folder, triton, grpc_port=grpc_port, **settings) as server:
        server.infer("puppet", {"X": [1]}, as_tenant("slow")).raise_for_status()
        with grpc.insecure_channel(f"127.0.0.1:{grpc_port}") as server.channel:
            yield server


@pytest.mark.parametrize(("route", "case"), cases(RELEASED["http"]))
def test_route(triton, gateway, route, case):
    check_route(triton, gateway, route, case, ADMIN)


def test_over_its_rate(gateway):
    reply = gateway.infer("puppet", {"X": [1]}, as_tenant("slow"))
    found = {"status": reply.status_code, "headers": dict(reply.headers), "body": reply.json()}
    assert_holds(found, RELEASED["over its rate"])


def test_grpc(gateway):
    released = RELEASED["grpc"]
    metadata = ("authorization", "Bearer slow-key"), ("x-request-id", "own")
    with pytest.raises(grpc.RpcError) as caught:
        request = service_pb2.ModelInferRequest(model_name="puppet")
        service_pb2_grpc.GRPCInferenceServiceStub(gateway.channel).ModelInfer(
            request, metadata=metadata
        )
    assert caught.value.code().name == released["status over its rate"]
    assert_holds(dict(caught.value.trailing_metadata()), released["trailing metadata"])
    for service in released["health services"]:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(gateway.channel).Check(request)
        assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_metrics_and_log_fields(triton, gateway):
    for each in cases(RELEASED["http"]):
        check_route(triton, gateway, *each.values, ADMIN)
    gateway.infer("puppet", {"X": [1]}, as_tenant("slow"))
    gateway.infer("puppet", {"X": [1]}, bearer(SIGNER.token()))
    wait_for(lambda: gateway.metric("model_unloads_total") and gateway.metric("captured_total"))
    scrape = gateway.scrape()
    for name in RELEASED["metrics"]:
        check_metric(scrape, RELEASED, name)
    assert_holds(gateway.log_lines(), RELEASED["log_lines"])
    assert set().union(*gateway.log_lines()) <= set(NAMES["log fields"])


@pytest.mark.parametrize("route", NAMES["fields"])
def test_the_record_has_every_field(gateway, route):
    def found():
        return fields_of(gateway.http.request(*route.split(), headers=ADMIN).json())

    released = {
        place: {name for each in names for name in (each if type(each) is list else [each])}
        for place, names in NAMES["fields"][route].items()
    }
    gateway.infer("rolled", {"X": [1]}, ADMIN).raise_for_status()
    wait_for(lambda: found().keys() >= released.keys())  # a history comes with its first report
    assert found() == released


@pytest.mark.slow
def test_spans(triton, tmp_path):
    body, port = {"model": "vllm", "prompt": "x", "max_tokens": 2, "temperature": 0}, free_port()
    with (
        collector() as (url, spans),
        Gateway(tmp_path, triton, grpc_port=port, env={"OTEL_EXPORTER_OTLP_ENDPOINT": url}) as own,
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
    ):
        own.http.post("/v1/completions", json=body).raise_for_status()
        with pytest.raises(grpc.RpcError):
            request = service_pb2.ModelInferRequest(model_name="nothing")
            service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert_holds(spans, RELEASED["spans"])


def test_the_record_has_every_metric_and_every_route(gateway):
    metrics = read("telemetry")["metrics"] | RELEASED["metrics"] | RELEASED["metrics of faults"]
    assert documented_metrics() == {n: (kind, set(labels)) for n, (kind, labels) in metrics.items()}
    recorded = [each.values[0].partition("?")[0] for each in cases(read("http") + RELEASED["http"])]
    for path, methods in gateway.http.get("/openapi.json", headers=ADMIN).json()["paths"].items():
        for method in methods:
            pattern = re.sub(r"{.*?}", "[^/]+", f"{method.upper()} {path}")
            assert any(re.fullmatch(pattern, route) for route in recorded), pattern
