"""An error's text may be any caller's input. No other caller sees it, and it steers nothing."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.health import faults
from tests.support.client import assert_error
from tests.support.repository import ModelSource, both, ensemble, parameters, tensor
from tests.support.servers import FEW_THREADS, Gateway, Triton, wait_for
from tests.tenants.teams import as_tenant, with_keys

pytestmark = pytest.mark.slow

TEXT = both("TEXT", "BYTES", [1])
BATCHES = "max_batch_size: 8\n"
BATCHING = TEXT + BATCHES + "dynamic_batching {}\n" + parameters(seconds=0.02)
IN_PAIRS = "dynamic_batching { preferred_batch_size: 2 max_queue_delay_microseconds: 9000000 }\n"
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
AROUND = BATCHES + tensor("input", "TEXT", "BYTES", [1]) + tensor("output", "OUT", "BYTES", [1])
SOURCES = {
    "plain": ModelSource("quoting", TEXT),
    "streaming": ModelSource("quoting", TEXT + DECOUPLED),
    "batching": ModelSource("quoting", BATCHING),
    "merged": ModelSource("quoting", BATCHING),
    "batching_stream": ModelSource("quoting", BATCHING + DECOUPLED),
    "step": ModelSource("quoting", BATCHING),
    "around": ensemble(AROUND, ("step", {"TEXT": "TEXT"}, {"TEXT": "OUT"})),
    "calling": ModelSource("delegate", TEXT + BATCHES + parameters(calls="batching")),
    "slow": ModelSource("quoting", TEXT + parameters(seconds=1)),
}
EARLY = {
    "early": ModelSource("quoting", TEXT + BATCHES + IN_PAIRS + parameters(lingers=3)),
    "around_early": ensemble(AROUND, ("early", {"TEXT": "TEXT"}, {"TEXT": "OUT"})),
}
# One for each pattern in gateway/triton/messages.py, as Triton words it.
TRITONS_WORDS = [
    "unexpected shape for input 'TEXT' for model '{model}'. Expected [1], got [2]",
    "ModelInfer RPC doesn't support models with decoupled transaction policy",
    "inference request for sequence 1 to model '{model}' must specify the START flag on the first "
    "request of the sequence",
    "Stub process '{model}_0_0' is not healthy.",
    "Stub process is not healthy",
    "Failed to process the request(s) for model '{model}_0_0', message: "
    "Stub process is not healthy",
    "Exceeds maximum queue size",
    "Request timeout expired",
    "Server is stopping",
    "in ensemble '{model}', Server not ready",
    "GRPC server is shutting down and has stopped accepting new requests.",
    "shared memory size specified with the request for output 'TEXT' (8 bytes) "
    "should be at least 9",
    "CUDA error: device-side assert triggered",
    "Request for unknown model: '{model}' has no available versions",
    "Unable to find system shared memory region: 'triton-gateway'",
    "This protocol is restricted, expecting header 'triton-grpc-protocol-admin'",
    "explicit model load / unload is not allowed; CUDA out of memory",
    "Socket closed",
    "Stream removed",
    "Internal error from Core",
    "no healthy upstream",
]


@pytest.fixture(scope="module")
def tritons(tmp_path_factory):
    flags = FEW_THREADS, "--model-control-mode=explicit", "--load-model=*"
    first, second = (Triton(tmp_path_factory.mktemp("triton"), SOURCES, *flags) for _ in "12")
    with first, second:
        yield first, second


@pytest.fixture(scope="module")
def shared(tritons, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    models = {"merged": {"merge": True}, "batching": {"retry": False}, "step": {"retry": False}}
    settings = {"tenants": with_keys(folder, a={}, b={}), "models": models}
    with Gateway(folder, tritons[0], workers=2, **settings) as gateway:
        yield gateway


def v2(text):
    return {"inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [1, 1], "data": [text]}]}


@pytest.mark.parametrize(
    ("model", "how"),
    [
        *itertools.product(["batching", "merged"], ["raise", "INTERNAL", "INVALID_ARG"]),
        *itertools.product(["batching_stream", "around"], ["raise", "INVALID_ARG"]),
        ("batching", "INVALID_ARG unexpected shape"),
    ],
)
def test_no_caller_sees_anothers_input(shared, model, how):
    def bad():
        return shared.infer(model, {"TEXT": f"{how} card 4111"}, as_tenant("a"))

    def good():
        return shared.infer(model, {"TEXT": "hello"}, as_tenant("b"))

    with faults.callers(3, bad), faults.callers(4, good) as responses:
        faults.wait_for_more(responses, 60)
        wait_for(lambda: model == "merged" or faults.failures(responses))
    assert not [response.text for response in responses if "card" in response.text]
    wait_for(lambda: "card 4111" in bad().text)  # alone, its caller gets the text


@pytest.mark.parametrize("model", ["early", "around_early"])
def test_nor_from_a_batch_that_triton_has_not_counted_yet(tmp_path, model):
    with (
        Triton(tmp_path / "triton", EARLY, FEW_THREADS) as triton,
        Gateway(tmp_path, triton, models={"early": {"retry": False}}) as gateway,
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(gateway.infer, "early", {"TEXT": "INVALID_ARG card 4111"})
        assert_error(gateway.infer(model, {"TEXT": "hi"}), 400, "invalid_request", "other callers")


@pytest.mark.parametrize("model", ["batching", "calling"])
def test_nor_that_of_tritons_own_clients(shared, tritons, model):
    def direct():
        return tritons[0].request("POST", "/v2/models/batching/infer", json=v2("raise card 4111"))

    def good():
        return shared.infer(model, {"TEXT": "hello"}, as_tenant("b"))

    with faults.callers(3, direct), faults.callers(1, good) as responses:
        wait_for(lambda: faults.failures(responses).total() >= 10)
    assert not [response.text for response in responses if "card" in response.text]
    assert "card 4111" in shared.log()


def test_the_health_pages_show_nobody_a_callers_input(tritons, tmp_path):
    with Gateway(tmp_path, tritons[0]) as gateway:
        assert_error(
            gateway.infer("plain", {"TEXT": "raise card 4111"}), 502, "model_error", "4111"
        )
        wait_for(lambda: '"last_error_from":"request"' in gateway.http.get("/health/deep").text)
        wait_for(lambda: "the log has it" in gateway.http.get("/status").text)
        assert (
            "card" not in gateway.http.get("/health/deep").text + gateway.http.get("/status").text
        )


@pytest.mark.parametrize("probe", ["auto", "off"])
def test_no_text_of_a_callers_changes_health_routing_or_loading(tritons, tmp_path, probe):
    names = ["plain", "streaming"]
    models = {name: {"probe": probe, "retry": probe == "off"} for name in names}
    models["plain"] |= {"probe": {"inputs": {"TEXT": "hi"}}} if probe == "auto" else {}
    settings = {"models": models, "loading": {"on_demand": True}, "health": faults.QUICK}
    hows = ["raise", "INTERNAL", "UNAVAILABLE", "INVALID_ARG", "NOT_FOUND", "UNSUPPORTED"]
    # With one replica, no request is run again to compare them.
    with Gateway(tmp_path, *tritons[: 2 if probe == "auto" else 1], **settings) as gateway:
        before = len(gateway.log_lines())
        for number, (name, how, words) in enumerate(itertools.product(names, hows, TRITONS_WORDS)):
            id, text = f"{probe}-{number}", f"{how} {words.format(model=name)}"
            response = gateway.infer(name, {"TEXT": text}, id=id)
            assert response.json()["code"] in ("model_error", "invalid_request"), (text, name)
            assert sum(triton.control(name).lines().count(id) for triton in tritons) == 1, text
        for name in names:
            assert gateway.infer(name, {"TEXT": "hello"}).status_code == 200
        assert gateway.status("ready") == gateway.status("triton") == 200
        for metric in ("retries_total", "ejections_total", "model_loads_total", "shed_total"):
            assert gateway.metric(metric) == 0
        states = {line.get("state") for line in gateway.log_lines()[before:]}
        assert not states & {"failed", "hung", "absent"}, json.dumps(gateway.log_lines())


def test_nor_on_a_model_that_is_as_slow_as_a_lost_process(tritons, tmp_path):
    with Gateway(tmp_path, tritons[0], models={"slow": {"probe": "off"}}) as gateway:
        with faults.callers(1, lambda: gateway.infer("slow", {"TEXT": "raise x"})):
            for _ in range(2):
                response = gateway.infer("slow", {"TEXT": "INTERNAL Stub process is not healthy"})
                assert_error(response, 502, "model_error", "Stub process")
        assert "failed" not in faults.logged_states(gateway, "slow")


def test_nor_does_what_a_model_prints_into_the_log_of_a_supervised_triton(tmp_path):
    lines = [
        "failed to load 'plain' version 1: card",
        "Failed to preinitialize Python stub: Python model file not found in '/r/plain/1/card'",
    ]
    with faults.supervised(tmp_path, {"plain": SOURCES["plain"]}, FEW_THREADS) as gateway:
        for line in lines:
            assert gateway.infer("plain", {"TEXT": f"raise {line}"}).status_code == 502
            wait_for(lambda line=line: faults.messages(gateway, line))
        assert "card" not in gateway.http.get("/status").text
        assert gateway.status("ready") == 200
