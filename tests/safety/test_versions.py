"""Every step of a sequence, and every piece of a batch, goes to the version that it began on."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.loading.rig import ALL_VERSIONS, CONTROL, Site, replicas
from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.grpc_calls import GrpcGateway, Port, output, request
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

OUT = "max_batch_size: 2\n" + models.tensor("output", "OUT", "FP32", [2])
NUMBERS = OUT + models.tensor("input", "X", "INT32", [1])
TEXTS = OUT + models.tensor("input", "TEXT", "BYTES", [1])
STATEFUL = NUMBERS + (
    "sequence_batching { max_sequence_idle_microseconds: 60000000 "
    "oldest { max_candidate_sequences: 64 } }"
)
DECOUPLED = " model_transaction_policy { decoupled: true }"
CONFIGS = {
    **dict.fromkeys(("plain", "aliased", "unseen", "named", "uneven"), STATEFUL + ALL_VERSIONS),
    **dict.fromkeys(("streamed", "twice"), STATEFUL + ALL_VERSIONS),
    "decoupled": STATEFUL + ALL_VERSIONS + DECOUPLED,
    "replaced": STATEFUL,
    **dict.fromkeys(("infer", "embeddings", "spread", "step"), TEXTS + ALL_VERSIONS),
    **dict.fromkeys(("cut", "swapped"), TEXTS),
}
SOURCES = {name: models.ModelSource("versioned", config) for name, config in CONFIGS.items()}
SOURCES["whole"] = models.ensemble(TEXTS, ("step", {"TEXT": "TEXT"}, {"OUT": "OUT"}))
SPLIT = {name: {"merge": True} for name in ("infer", "spread", "cut", "swapped", "whole")}
ROWS = {"TEXT": ["a"] * 40}


@pytest.fixture(scope="module")
def tritons(tmp_path_factory):
    with replicas(tmp_path_factory.mktemp("tritons"), SOURCES) as pair:
        yield pair


@pytest.fixture(scope="module")
def alone(tritons, tmp_path_factory):
    settings = {"models": SPLIT, "health": {"required_models": "any"}}
    load(tritons[:1], "plain")
    with GrpcGateway(tmp_path_factory.mktemp("alone"), tritons[0], **settings) as server:
        yield server


@pytest.fixture(scope="module")
def site(tritons, alone, tmp_path_factory):
    """Two workers, two replicas, and tenants."""
    settings = {"models": SPLIT, "aliases": {"nick": "aliased"}}
    with Site(tmp_path_factory.mktemp("site"), *tritons, **settings) as server:
        yield server


def load(tritons, name, version=None):
    """On Triton's own port, so that the gateway hears of it only at its next poll."""
    for triton in tritons:
        if version:
            models.write_model(triton.repository, name, SOURCES[name], version)
        triton.request("POST", f"/v2/repository/models/{name}/load").raise_for_status()


def sees(gateway, name, version, count=1):
    labels = {"model": name, "version": str(version), "state": "healthy"}
    wait_for(lambda: all(gateway.metric("version_health", **labels) == count for _ in range(6)))


def send(gateway, name, sequence, version=None, **flags):
    parameters = {"sequence_id": sequence} | {f"sequence_{k}": v for k, v in flags.items()}
    named = {"version": version} if version else {}
    return gateway.infer(name, {"X": [1]}, parameters=parameters, **named)


def step(*arguments, **more):
    """The version that ran it, and how many steps that has seen."""
    reply = send(*arguments, **more)
    assert reply.status_code == 200, reply.text
    return tuple(reply.json()["outputs"]["OUT"][0])


def test_a_sequence_stays_on_its_version_from_the_moment_of_the_load(tritons, alone):
    assert step(alone, "plain", 1, start=True) == (1, 1)
    load(tritons[:1], "plain", 2)
    assert step(alone, "plain", 1) == (1, 2)
    sees(alone, "plain", 2)
    assert step(alone, "plain", 1) == (1, 3)
    assert step(alone, "plain", 1, start=True) == (2, 1)
    assert step(alone, "plain", 1, end=True) == (2, 2)


def test_so_it_does_behind_an_alias_with_tenants_and_workers(tritons, site):
    load(tritons, "aliased")
    sees(site, "aliased", 1, 2)
    ids = [*range(1, 6), "a", "b", "c"]
    assert {step(site, "nick", each, start=True) for each in ids} == {(1, 1)}
    load(tritons, "aliased", 2)
    for count in range(2, 6):
        assert {step(site, "nick", each) for each in ids} == {(1, count)}


@pytest.mark.parametrize("name", ["streamed", "decoupled"])
def test_so_it_does_on_a_grpc_stream(tritons, alone, name):
    load(tritons[:1], name)
    sees(alone, name, 1)
    x = {"X": np.ones((1, 1), np.int32)}
    with Port(alone) as port, port.open_stream() as (put, responses):
        put(request(name, x, sequence_id=1, sequence_start=True))
        assert output(next(responses), "OUT") == [[1, 1]]
        load(tritons[:1], name, 2)
        for _ in range(4):
            put(request(name, x, sequence_id=1))
        found = [next(responses) for _ in range(4)]
    assert [each.error_message for each in found] == [""] * 4
    assert sorted(output(each, "OUT") for each in found) == [[[1, n]] for n in range(2, 6)]


def test_a_gateway_that_never_saw_the_start_finds_the_version(tritons, alone):
    def begin(sequence, version):
        entry = {"name": "X", "datatype": "INT32", "shape": [1, 1], "data": [1]}
        body = {"inputs": [entry], "parameters": {"sequence_id": sequence, "sequence_start": True}}
        path = f"/v2/models/unseen/versions/{version}/infer"
        tritons[0].request("POST", path, json=body).raise_for_status()

    load(tritons[:1], "unseen")
    sees(alone, "unseen", 1)
    load(tritons[:1], "unseen", 2)
    begin(2, 2)
    assert step(alone, "unseen", 2) == (2, 2)
    begin(1, 1)
    assert [step(alone, "unseen", 1) for _ in range(2)] == [(1, 2), (1, 3)]
    assert_error(send(alone, "unseen", 3), 400, "invalid_request", "sequence_start")


def test_steps_that_name_no_version_follow_a_start_that_does(tritons, alone):
    load(tritons[:1], "named", 2)
    sees(alone, "named", 2)
    assert step(alone, "named", 1, 1, start=True) == (1, 1)
    assert step(alone, "named", 1) == (1, 2)
    assert_error(send(alone, "named", 1, 2), 400, "invalid_request", "sequence_start")
    refused = alone.infer("named", {}, parameters={"sequence_id": 1, "sequence_start": True})
    assert_error(refused, 400, "invalid_request", "missing")
    assert step(alone, "named", 1) == (1, 3)


def test_one_id_may_run_on_two_versions(tritons, alone):
    load(tritons[:1], "twice", 2)
    sees(alone, "twice", 2)
    assert [step(alone, "twice", 1, v, start=True) for v in (None, 1)] == [(2, 1), (1, 1)]
    assert [step(alone, "twice", 1, v) for v in (None, 1)] == [(2, 2), (1, 2)]
    assert [step(alone, "twice", 1, v, end=True) for v in (1, None)] == [(1, 3), (2, 3)]


def test_sequences_go_on_while_the_replicas_have_different_versions(tritons, site):
    load(tritons, "uneven")
    sees(site, "uneven", 1, 2)
    ids = range(1, 13)
    assert {step(site, "uneven", each, start=True) for each in ids} == {(1, 1)}
    load(tritons[1:], "uneven", 2)
    assert {step(site, "uneven", each) for each in ids} == {(1, 2)}
    sees(site, "uneven", 2)
    assert {step(site, "uneven", each) for each in ids} == {(1, 3)}


def test_a_sequence_is_told_that_its_version_has_gone_and_can_begin_again(tritons, alone):
    load(tritons[:1], "replaced")
    sees(alone, "replaced", 1)
    assert step(alone, "replaced", 1, start=True) == (1, 1)
    load(tritons[:1], "replaced", 2)
    assert_error(send(alone, "replaced", 1), 502, "replica_lost", "version 1", "sequence_start")
    assert step(alone, "replaced", 2, start=True) == (2, 1)
    assert_error(send(alone, "replaced", 1), 502, "replica_lost", "version 1", "sequence_start")
    assert step(alone, "replaced", 1, start=True) == (2, 1)


def during(tritons, name, call, change):
    """The reply to a batch whose first pieces are inside version 1 during the change."""
    controls = [triton.control(name) for triton in tritons]
    for control in controls:
        control.set("hang")
    with ThreadPoolExecutor() as pool:
        try:
            reply = pool.submit(call)
            wait_for(lambda: all("batch" in control.lines() for control in controls))
            change()
        finally:
            for control in controls:
                control.clear("hang")
        return reply.result()


def versions(reply):
    assert reply.status_code == 200, reply.text
    if "data" in (body := reply.json()):
        return [each["embedding"][0] for each in body["data"]]
    return [row[0] for row in body["outputs"]["OUT"]]


@pytest.mark.parametrize("name", ["infer", "embeddings"])
def test_all_pieces_run_on_the_first_ones_version(tritons, alone, name):
    def call():
        if name == "infer":
            return alone.infer(name, ROWS, id="batch")
        body = {"model": name, "input": ROWS["TEXT"]}
        return alone.http.post("/v1/embeddings", json=body, headers={"X-Request-Id": "batch"})

    load(tritons[:1], name)
    sees(alone, name, 1)
    assert versions(during(tritons[:1], name, call, lambda: load(tritons[:1], name, 2))) == [1] * 40


def test_a_batch_whose_version_has_gone_is_not_finished_by_another(tritons, alone):
    load(tritons[:1], "cut")
    sees(alone, "cut", 1)
    reply = during(
        tritons[:1],
        "cut",
        lambda: alone.infer("cut", ROWS, id="batch"),
        lambda: load(tritons[:1], "cut", 2),
    )
    assert_error(reply, 503, "unavailable", "version 1", "retry")
    assert versions(alone.infer("cut", ROWS)) == [2] * 40


def test_a_batch_that_comes_just_after_its_version_went_runs_on_the_new_one(tritons, alone):
    load(tritons[:1], "swapped")
    sees(alone, "swapped", 1)
    load(tritons[:1], "swapped", 2)
    assert versions(alone.infer("swapped", ROWS)) == [2] * 40


def test_pieces_avoid_a_replica_whose_ensemble_runs_other_versions(tritons, site):
    load(tritons[1:], "step", 2)
    load(tritons, "whole")
    sees(site, "whole", 1, 2)
    for _ in range(4):
        assert len(set(versions(site.infer("whole", ROWS)))) == 1


def test_a_piece_that_is_retried_on_another_replica_keeps_its_version(tritons, site):
    def change():
        load(tritons[:1], "spread", 2)
        sees(site, "spread", 2)
        tritons[1].stop()

    load(tritons, "spread")
    sees(site, "spread", 1, 2)
    reply = during(tritons, "spread", lambda: site.infer("spread", ROWS, id="batch"), change)
    assert versions(reply) == [1] * 40


def test_an_admins_load_of_a_third_version_keeps_the_seconds_sequences(tmp_path):
    repository = models.write_repository(tmp_path, {"m": SOURCES["plain"]})
    arguments = ("serve", "--model-repository", repository, "--", *CONTROL[1:])
    with Site(tmp_path, arguments=arguments, workers=1) as site:
        for version in (1, 2):
            assert step(site, "m", version, start=True) == (version, 1)
            models.write_model(repository, "m", SOURCES["plain"], version + 1)
            site.control("load", "m").raise_for_status()
        assert [step(site, "m", version) for version in (1, 2)] == [(1, 2), (2, 2)]
