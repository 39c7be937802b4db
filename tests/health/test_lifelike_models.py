"""On one replica, a model that works is never called down, and one that hangs always is."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.health import faults, lifelike
from tests.health.faults import X, callers, failures, logged_states, wait_for_more, wait_for_state
from tests.health.lifelike import BAD_SIGNAL, SIGNAL, checked, deep_entry, generate
from tests.support.client import assert_error
from tests.support.repository import write_model
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

CACHED = {
    "tokens": checked(lifelike.CACHED + lifelike.BATCHING, "INT64", below=100),
    "one_id": checked(lifelike.CACHED, "INT32", [1]),
    "one_class": checked(lifelike.CACHED, "INT32", [1], below=10),
}
GENERATORS = {"llm": lifelike.llm(), "chat": lifelike.llm(prefix="user:")}
PAST_THE_THRESHOLD = faults.QUICK["hung_after_ms"] / 1000 + 1.5


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    sources = {
        **CACHED,
        **GENERATORS,
        "vllm": lifelike.VLLM,
        "versions": checked(lifelike.ALL_VERSIONS),
        "raises": checked(),
        "batching": checked(lifelike.BATCHING),
    }
    server = Triton(tmp_path_factory.mktemp("triton"), sources, *lifelike.WITH_CACHE)
    write_model(server.repository, "versions", sources["versions"], version=2)
    server.control("raises").set("broken")
    with server:
        yield server


@pytest.fixture(scope="module")
def shared_gateway(triton, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), triton, health=faults.QUICK) as server:
        yield server


@pytest.fixture
def gateway(shared_gateway):
    wait_for(lambda: shared_gateway.status("ready") == 200)
    return shared_gateway


def was_down(gateway, model):
    return bool({"hung", "failed"} & set(logged_states(gateway, model)))


@pytest.mark.parametrize("model", ["llm", "vllm"])
def test_a_text_generator_is_asked_for_one_token(gateway, triton, model):
    wait_for_state(gateway, model, "healthy")
    probes = {line for line in triton.control(model).lines() if line.startswith("probe")}
    assert probes == {"probe:1"}


def test_one_long_generation_on_two_instances_is_no_hang(gateway):
    """`chat` refuses every probe. Nobody else calls meanwhile, as that would show progress."""
    tokens = int(PAST_THE_THRESHOLD * lifelike.TOKENS_A_SECOND)
    with ThreadPoolExecutor() as pool, callers(1, lambda: gateway.status("ready"), 0.1) as ready:
        long = [pool.submit(generate, gateway, model, tokens) for model in GENERATORS]
        assert not failures([each.result() for each in long])
    assert set(ready) == {200}
    for model in GENERATORS:
        assert not was_down(gateway, model)
        assert generate(gateway, model, 1).status_code == 200


def test_a_model_that_always_raises_shows_its_failures_but_is_not_called_down(gateway):
    for _ in range(20):
        assert_error(gateway.infer("raises", X), 502, "model_error", "illegal memory access")
    wait_for(lambda: deep_entry(gateway, "raises")[1]["requests_failed"] == 20)
    status, entry = deep_entry(gateway, "raises")
    assert (status, entry["state"], entry["requests_served"]) == (200, "unverified", 0)
    assert "illegal memory access" in entry["last_error"]
    assert entry["last_error_at"] >= entry["since"]
    assert "models.raises.probe" in entry["fix"]
    assert gateway.metric("requests_total", model="raises", code="model_error") == 20
    assert gateway.status("ready") == 200


def test_callers_with_nothing_but_bad_input_leave_a_batching_model_healthy(gateway, triton):
    """Their requests fail the batches that probes are in."""
    wait_for_state(gateway, "batching", "healthy")
    journal = triton.control("batching").lines
    before = journal().count("probe")
    with callers(4, lambda: gateway.infer("batching", BAD_SIGNAL), pause=0) as responses:
        wait_for(lambda: journal().count("probe") >= before + 8)
    assert {response.status_code for response in responses} == {502}
    assert not was_down(gateway, "batching")
    assert gateway.infer("batching", SIGNAL).status_code == 200


def test_a_response_cache_does_not_hide_a_hang(gateway, triton):
    for model in CACHED:
        wait_for_state(gateway, model, "healthy")
        assert gateway.infer(model, {"X": [3]}).status_code == 200
        assert not was_down(gateway, model)
    try:
        for model in CACHED:
            triton.control(model).set("hang")
        with callers(1, lambda: gateway.infer("one_id", {"X": [3]}), 0.05) as hits:
            for model in CACHED:
                wait_for_state(gateway, model, "hung")
        assert hits[0].status_code == 200
        assert gateway.status("ready") == 503
    finally:
        for model in CACHED:
            triton.control(model).clear("hang")
    for model in CACHED:
        wait_for_state(gateway, model, "healthy")


def test_each_version_is_judged_by_itself(gateway, triton):
    def ready(version):
        return gateway.http.get(f"/v2/models/versions/versions/{version}/ready").is_success

    triton.control("versions").set("hang-1")
    try:
        with callers(1, lambda: gateway.infer("versions", X), 0.05) as newest:
            wait_for(lambda: not ready(1), 20)
            wait_for_more(newest, 3)
        assert not failures(newest)
        assert ready(2)
        assert gateway.status("ready") == 200
        assert_error(gateway.infer("versions", X, version="1"), 503, "unavailable", "hung")
        assert gateway.metric("version_health", model="versions", version="1", state="hung") == 1
        states = deep_entry(gateway, "versions")[1]["versions"]
        assert (states["1"]["state"], states["2"]["state"]) == ("hung", "healthy")
    finally:
        triton.control("versions").clear("hang-1")
    wait_for(lambda: ready(1))


def test_a_triton_whose_statistics_are_late_is_alive(gateway, triton):
    def statistics_time_out(seconds):
        with grpc.insecure_channel(triton.address, [("grpc.enable_http_proxy", 0)]) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            call = stub.ModelStatistics.future(service_pb2.ModelStatisticsRequest(), seconds)
            return call.code() is grpc.StatusCode.DEADLINE_EXCEEDED

    with (
        callers(1, lambda: gateway.infer("batching", SIGNAL), 0.05) as responses,
        callers(1, lambda: gateway.status("ready"), 0.1) as ready,
        lifelike.late_statistics(triton),
    ):
        assert statistics_time_out(4.5)
    assert not failures(responses)
    assert set(ready) == {200}
    assert not faults.messages(gateway, "no answer")
