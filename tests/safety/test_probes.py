"""Probes do no harm, and other clients' mistakes do not fail them."""

import contextlib
import re

import pytest
import yaml

from tests.doctor.test_doctor import examine
from tests.health import faults
from tests.health.lifelike import WITH_CACHE
from tests.support.repository import Control, ModelSource, both, ensemble, parameters, tensor
from tests.support.servers import FEW_THREADS, Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

TEXT = both("TEXT", "BYTES", [1])
BATCHING = TEXT + "max_batch_size: 8 dynamic_batching {}\n" + parameters(seconds=0.02)
LENGTH = both("LENGTH", "INT32", [1])
WARMUP = """model_warmup { name: "w" batch_size: 1
    inputs { key: "LENGTH" value { data_type: TYPE_INT32 dims: [1] zero_data: true } } }"""


def around(step, datatype, name, more=""):
    config = more + tensor("input", name, datatype, [1]) + tensor("output", "OUT", datatype, [1])
    return ensemble(config, (step, {name: name}, {name: "OUT"}))


def on_a_gpu(config):
    """The bundled Triton refuses KIND_GPU here. With this kind, a model chooses its devices."""
    return ModelSource("sticky", config, kind="KIND_MODEL")


SOURCES = {
    "batching": ModelSource("quoting", BATCHING),
    "own_probe": ModelSource("quoting", BATCHING),
    "step": ModelSource("quoting", BATCHING),
    "around": around("step", "BYTES", "TEXT", "max_batch_size: 8\n"),
    "calling": ModelSource("delegate", TEXT + "max_batch_size: 8\n" + parameters(calls="called")),
    "called": ModelSource("quoting", BATCHING),
    "billing": ModelSource("quoting", TEXT),
    "around_billing": around("billing", "BYTES", "TEXT"),
    "gpu": on_a_gpu(LENGTH),
    "gpu_step": on_a_gpu(LENGTH),
    "around_gpu": around("gpu_step", "INT32", "LENGTH"),
    "gpu_cached": on_a_gpu(
        LENGTH + WARMUP + parameters(lowest=0) + "response_cache { enable: true }"
    ),
}
MODELS = {
    "billing": {"retry": False},
    "own_probe": {"probe": {"inputs": {"TEXT": "hi"}, "outputs": {"TEXT": "hi"}}},
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), SOURCES, FEW_THREADS, *WITH_CACHE) as server:
        yield server


@pytest.fixture
def gateway(triton, tmp_path):
    # Rarely, Triton 2.51 crashes as a gRPC client leaves in mid-call, as the last gateway did.
    if triton.process.poll() is not None:
        triton.start()
    with Gateway(tmp_path, triton, models=MODELS, health={"probe_interval_ms": 200}) as server:
        yield server


def described(gateway, model):
    (replica,) = gateway.http.get("/health/deep").json()["replicas"].values()
    return replica["models"][model]


def probes(gateway, model):
    return gateway.metric("probe_duration_seconds_count", model=model)


def bad_clients(triton, model, how="raise"):
    body = {
        "inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [1, 1], "data": [f"{how} x"]}]
    }
    return faults.callers(
        12, lambda: triton.request("POST", f"/v2/models/{model}/infer", json=body)
    )


@pytest.mark.parametrize(
    ("model", "theirs", "how"),
    [
        ("batching", "batching", "raise"),
        ("own_probe", "own_probe", "INVALID_ARG"),
        ("around", "around", "raise"),
        ("calling", "called", "raise"),
    ],
)
def test_other_clients_bad_input_leaves_it_ready(gateway, triton, model, theirs, how):
    faults.wait_for_state(gateway, model, "healthy")
    with bad_clients(triton, theirs, how):
        goal = probes(gateway, model) + 10
        wait_for(lambda: probes(gateway, model) >= goal)
    assert faults.logged_states(gateway, model)[-1] == "healthy"
    assert not faults.messages(gateway, "not ready")


def test_a_broken_model_is_found_among_them_all_the_same(gateway, triton):
    faults.wait_for_state(gateway, "batching", "healthy")
    with bad_clients(triton, "batching"):
        triton.control("batching").set("broken")
        try:
            faults.wait_for_state(gateway, "batching", "failed")
        finally:
            triton.control("batching").clear("broken")
        faults.wait_for_state(gateway, "batching", "healthy")


def test_nothing_is_invented_for_a_model_with_effects_or_for_a_gpus_integers(gateway, triton):
    wait_for(lambda: probes(gateway, "gpu_cached") >= 5)
    for model in ("billing", "around_billing"):
        assert described(gateway, model)["cause"] == "has_effects"
    for model in ("gpu", "around_gpu"):
        assert described(gateway, model)["cause"] == "unknown_integers"
    for model in ("billing", "gpu", "gpu_step"):
        assert not triton.control(model).lines()
    assert set(triton.control("gpu_cached").lines()) == {"0"}  # its owner's warm-up sample
    assert gateway.status("ready") == 200
    assert gateway.infer("around_gpu", {"LENGTH": 5}).json()["outputs"] == {"OUT": [5]}


def test_doctor_prints_a_probe_to_paste(triton, tmp_path):
    code, _ = examine(tmp_path / "first", triton, models=MODELS)
    log = (tmp_path / "first/log").read_text()
    found = re.search(r"^model gpu .*?\n( +)(models:\n.*?)\n(?=\S)", log, re.DOTALL | re.MULTILINE)
    pasted = yaml.safe_load(found[1] + found[2])
    assert code == 0
    code, rows = examine(tmp_path / "second", triton, models=MODELS | pasted["models"])
    assert code == 0 and rows["model gpu"].startswith("passed")


@pytest.mark.parametrize(
    ("fault", "restarts"),
    [({}, 0), ({"says": "the session is invalid"}, 0), ({"lasts": "server"}, 1)],
    ids=["cuda", "other words", "outlives a reload"],
)
def test_a_sticky_fault_is_healed_and_its_input_never_sent_again(tmp_path, fault, restarts):
    sources = {"sticky": ModelSource("sticky", LENGTH + parameters(**fault))}
    sources["well"] = SOURCES["billing"]
    it = faults.supervised(tmp_path, sources, FEW_THREADS, health=faults.QUICK)
    with contextlib.ExitStack() as stack:
        stack.push(it.start(ready=False))
        control = Control(it.repository, "sticky")
        wait_for(control.lines)
        wait_for(lambda: it.infer("sticky", {"LENGTH": 5}).status_code == 200, every=0.1)
        assert len(faults.messages(it, "restarting Triton")) == restarts

        goal = probes(it, "well") + 10
        wait_for(lambda: probes(it, "well") >= goal)
        assert it.infer("sticky", {"LENGTH": 5}).status_code == it.status("ready") == 200
        assert control.lines().count("0") == 1
        assert described(it, "sticky")["cause"] == "probe_withheld"


def test_someone_elses_triton_is_said_to_need_a_restart(tmp_path):
    with Triton(tmp_path / "triton", {"sticky": ModelSource("sticky", LENGTH)}) as triton:
        gateway = Gateway(tmp_path, triton, health=faults.QUICK).start(ready=False)
        try:
            wait_for(lambda: gateway.status("triton") == 503)
            assert gateway.status("ready") == 503
            triton.stop()
            triton.start()
            wait_for(lambda: gateway.status("ready") == 200)
            assert gateway.infer("sticky", {"LENGTH": 5}).status_code == 200
            assert triton.control("sticky").lines().count("0") == 1
        finally:
            gateway.__exit__()


def test_a_model_that_only_refuses_some_input_is_left_alone(tmp_path):
    says = "CUDA error: invalid configuration argument"
    sources = {"picky": ModelSource("sticky", LENGTH + parameters(says=says, lowest=5, lasts="no"))}
    sources["well"] = SOURCES["billing"]
    body = {"inputs": [{"name": "LENGTH", "datatype": "INT32", "shape": [1], "data": [7]}]}
    flags = FEW_THREADS, "--model-control-mode=explicit", "--load-model=*"
    settings = {"health": faults.QUICK, "loading": {"on_demand": True}}
    with (
        Triton(tmp_path / "triton", sources, *flags) as triton,
        Gateway(tmp_path, triton, **settings) as gateway,
        faults.callers(1, lambda: triton.request("POST", "/v2/models/picky/infer", json=body)),
    ):
        wait_for(lambda: described(gateway, "picky")["cause"] == "refuses")
        for _ in range(4):
            assert gateway.infer("picky", {"LENGTH": 0}).status_code == 502
        goal = probes(gateway, "well") + 15
        wait_for(lambda: probes(gateway, "well") >= goal)
        assert gateway.infer("picky", {"LENGTH": 7}).status_code == 200
        assert len(triton.control("picky").lines("starts")) == 1
