"""Requests are judged by the config that Triton has now, on whichever replica has it."""

import shutil

import pytest

from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.repository import ModelSource, tensor, write_model
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

FLAGS = "--model-control-mode=explicit", "--log-verbose=1"
ALL_VERSIONS = "version_policy { all {} }\n"


def taking(name, datatype="FP32", more=""):
    tensors = tensor("input", name, datatype, [-1]) + tensor("output", "Y", "FP32", [-1])
    return ModelSource("first_input", tensors + more)


def load(triton, name, source, version=1):
    write_model(triton.repository, name, source, version)
    triton.request("POST", f"/v2/repository/models/{name}/load").raise_for_status()


@pytest.fixture(scope="module")
def tritons(tmp_path_factory):
    first, second = (Triton(tmp_path_factory.mktemp("triton"), {}, *FLAGS) for _ in range(2))
    with first, second:
        yield first, second


@pytest.fixture(scope="module")
def gateway(tritons, tmp_path_factory):
    """With no probes and no traffic, polls are slow to notice a reload."""
    settings = {name: {"probe": "off"} for name in ("changing", "rolling", "steady")}
    for triton in tritons:
        load(triton, "steady", taking("A"))
    with Gateway(tmp_path_factory.mktemp("gateway"), *tritons, models=settings) as server:
        wait_for(lambda: server.metric("replica_up") == 2)
        yield server


def v2(gateway, model, name, datatype="FP32"):
    entry = {"name": name, "datatype": datatype, "shape": [1], "data": [1]}
    return gateway.http.post(f"/v2/models/{model}/infer", json={"inputs": [entry]})


def test_the_next_request_after_a_reload_may_rely_on_it(gateway, tritons):
    triton = tritons[0]
    for source, call in [
        (taking("A"), lambda: gateway.infer("changing", {"A": [1]})),
        (taking("B"), lambda: gateway.infer("changing", {"B": [1]})),
        (taking("C"), lambda: v2(gateway, "changing", "C")),
        (taking("D"), lambda: gateway.http.post("/v2/models/changing/generate", json={"D": 1})),
        (taking("D", "INT32"), lambda: gateway.infer("changing", {"D": [1]})),  # Triton refuses
        (taking("D"), lambda: gateway.infer("changing", {"D": [0.5]})),
        (taking("E"), lambda: gateway.infer("changing", {"E": [0.5] * 100_000})),
    ]:
        load(triton, "changing", source)
        response = call()
        assert response.status_code == 200, (source, response.text)
    shutil.rmtree(triton.repository / "changing/1")
    load(triton, "changing", taking("F"), version=2)
    assert gateway.infer("changing", {"F": [1]}).json()["version"] == "2"
    load(triton, "changing", taking("G"), version=2)
    assert_error(gateway.infer("changing", {"F": [1]}), 400, "invalid_request", '"G"')


def test_both_configs_are_served_while_a_new_one_is_rolled_out(gateway, tritons):
    for triton, name in zip(tritons, "AB", strict=True):
        load(triton, "rolling", taking(name))
    wait_for(lambda: gateway.metric("model_health", model="rolling", state="unverified") == 2)
    for name in "AABBABAB":
        assert gateway.infer("rolling", {name: [1]}).status_code == 200
        assert v2(gateway, "rolling", name).status_code == 200
    assert_error(gateway.infer("rolling", {"C": [1]}), 400, "invalid_request", 'no input "C"')


def test_bad_requests_do_not_each_cost_triton_a_call(gateway, tritons):
    def reads():
        return tritons[0].log().count("Process for ModelConfig, rpc_ok=1")

    before = reads()
    for _ in range(300):
        assert gateway.infer("steady", {"nothing": [1]}).status_code == 400
    assert 0 < reads() - before < 300


def versions_served(gateway, model, **parameters):
    calls = [{**parameters, "sequence_id": n + 1} if parameters else {} for n in range(12)]
    replies = [gateway.infer(model, {"X": [1]}, parameters=each).json() for each in calls]
    return {reply.get("version") or reply["code"] for reply in replies}


def wait_for_versions(gateway, model, state, count):
    wait_for(lambda: gateway.metric("version_health", model=model, state=state) == count)


def test_the_newest_version_is_served_and_never_an_older_one_unasked(gateway, tritons):
    for triton, version in [(tritons[0], 1), (tritons[1], 1), (tritons[1], 2)]:
        load(triton, "uneven", models.puppet(ALL_VERSIONS), version)
    wait_for_versions(gateway, "uneven", "healthy", 3)
    assert versions_served(gateway, "uneven") == {"2"}

    tritons[1].control("uneven").set("poisoned")
    wait_for_versions(gateway, "uneven", "failed", 2)
    assert versions_served(gateway, "uneven") == {"unavailable"}
    assert gateway.infer("uneven", {"X": [1]}, version=1).json()["version"] == "1"
    tritons[1].control("uneven").clear("poisoned")


def test_new_sequences_begin_on_the_newest_version_and_old_ones_stay(gateway, tritons):
    def step(sequence, **flags):
        parameters = {"sequence_id": sequence, **flags}
        return gateway.infer("total", {"X": [1]}, parameters=parameters).json()

    load(tritons[0], "total", models.total())
    assert step("old", sequence_start=True)["version"] == "1"
    load(tritons[1], "total", models.total(), version=2)
    wait_for_versions(gateway, "total", "healthy", 2)
    assert versions_served(gateway, "total", sequence_start=True, sequence_end=True) == {"2"}
    assert step("old")["outputs"]["TOTAL"] == [[2]]
