"""A message that stops a generation reaches the replica that runs it, and only its own tenant's."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import grpc_calls
from tests.support.grpc_calls import GrpcGateway, Port
from tests.support.repository import PARAMETERS, ModelSource, tensor
from tests.support.servers import FEW_THREADS, Triton, wait_for
from tests.tenants.teams import as_tenant, with_keys

pytestmark = pytest.mark.slow

TEXT = tensor("input", "N", "INT32", [1], "optional: true")
TEXT += tensor("output", "text_output", "BYTES", [1])
STOP = tensor("input", "stop", "BOOL", [1], "optional: true")
DECOUPLED = "model_transaction_policy { decoupled: true }"
SOURCES = {
    "engine": ModelSource("stoppable", TEXT + STOP + DECOUPLED),
    "other_engine": ModelSource("stoppable", TEXT + STOP + DECOUPLED),
    "whole": ModelSource("stoppable", TEXT + STOP),
    "by_parameter": ModelSource("stoppable", TEXT + DECOUPLED),
    "parameters": PARAMETERS,
}


@pytest.fixture(scope="module")
def tritons(tmp_path_factory):
    first, second = (Triton(tmp_path_factory.mktemp("triton"), SOURCES, FEW_THREADS) for _ in "12")
    with first, second:
        yield first, second


@pytest.fixture(scope="module")
def gateway(tritons, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    settings = {"tenants": with_keys(folder, a={}, b={}, ops={"admin": True}), "workers": 2}
    with GrpcGateway(
        folder, *tritons, aliases={"llm": ["engine", "other_engine"]}, **settings
    ) as it:
        wait_for(lambda: it.http.get("/health/deep", headers=as_tenant("ops")).is_success)
        yield it


@contextlib.contextmanager
def stream(gateway, tenant="a"):
    metadata = [("authorization", f"Bearer {tenant}-key")]
    with Port(gateway) as port, port.open_stream(metadata=metadata, timeout=30) as opened:
        yield opened


def stop(model, id):
    if model == "by_parameter":
        return grpc_calls.request(model, id=id, cancel=True)
    return grpc_calls.request(model, {"stop": np.array([True])}, id)


def said(item):
    assert not item.error_message
    return item.infer_response.raw_output_contents[0][4:].decode()


def has_begun(tritons, id):
    controls = [triton.control(model) for triton in tritons for model in SOURCES]
    return any(line.endswith(id) for control in controls for line in control.lines())


@pytest.mark.parametrize("model", ["engine", "whole", "by_parameter", "llm"])
@pytest.mark.parametrize("at_once", [False, True])
def test_on_one_stream(gateway, tritons, model, at_once):
    with stream(gateway) as (send, responses):
        for number in range(8):
            send(grpc_calls.request(model, id=(id := f"{model}-{at_once}-{number}")))
            wait_for(lambda id=id: at_once or has_begun(tritons, id))
            send(stop(model, id))
            expected = {"success", "stopped"} | ({"began"} if model != "whole" else set())
            assert {said(next(responses)) for _ in expected} == expected


def test_also_while_generations_hold_every_permit(gateway, tritons):
    ids = [f"many-{number}" for number in range(12)]
    with stream(gateway) as (send, responses):
        for id in ids:
            send(grpc_calls.request("whole", id=id))
        for id in ids:
            send(stop("whole", id))
        assert [said(next(responses)) for _ in range(24)] == ["stopped"] * 12 + ["success"] * 12


def test_from_another_connection_and_so_another_worker(gateway, tritons):
    with ThreadPoolExecutor(1) as pool:
        for number in range(12):
            id = f"apart-{number}"
            running = pool.submit(
                gateway.infer, "whole", {}, as_tenant("a"), id=id, timeout_ms=9000
            )
            wait_for(lambda id=id: has_begun(tritons, id))
            with stream(gateway) as (send, responses):
                send(stop("whole", id))
                assert said(next(responses)) == "success"
            reply = running.result().json()
            assert (reply["id"], reply["outputs"]["text_output"]) == (id, ["stopped"])


def test_one_tenants_id_never_matches_anothers(tritons, tmp_path):
    (tmp_path / "default.keys").write_text("default-key\n")
    settings = {
        "tenants": with_keys(tmp_path, a={}, b={}),
        "auth": {"api_keys_file": "default.keys"},
    }
    control = tritons[0].control("engine")
    with GrpcGateway(tmp_path, tritons[0], **settings) as gateway, stream(gateway) as (send, ours):
        send(grpc_calls.request("engine", id="7"))
        assert said(next(ours)) == "began"
        for tenant in ("b", "default"):
            with stream(gateway, tenant) as (send_theirs, theirs):
                for id in ("7", control.lines()[-1]):
                    send_theirs(stop("engine", id))
                    assert said(next(theirs)) == "success"
        control.set("finish")
        last = next(ours)
        control.clear("finish")
    assert (said(last), last.infer_response.id) == ("finished", "7")


def test_other_models_get_the_id_as_it_is_but_no_caller_can_pose_as_a_probe(gateway):
    def seen(id):
        reply = gateway.infer("parameters", {}, as_tenant("a"), id=id).json()
        assert reply["id"] == id
        return reply["outputs"]["PARAMETERS"][0]

    assert '"id": "7"' in seen("7")
    assert '"id": "probe"' not in seen("probe")


def test_an_id_that_is_used_again_while_its_first_run_ends(gateway, tritons):
    with stream(gateway) as (send, responses):
        send(grpc_calls.request("engine", id="again"))
        assert said(next(responses)) == "began"
        for _ in range(24):
            send(stop("engine", "again"))
            send(grpc_calls.request("engine", id="again"))
            assert {said(next(responses)) for _ in range(3)} == {"success", "stopped", "began"}
        send(stop("engine", "again"))
        assert {said(next(responses)) for _ in range(2)} == {"success", "stopped"}
