"""The steps of a sequence reach Triton in the order of their arrival, without waiting callers."""

import contextlib
import http.client
import json
import select

import pytest

from tests.support.client import open_request
from tests.support.repository import ModelSource, tensor
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

TWO_SLOTS = (
    tensor("input", "X", "INT32", [-1])
    + tensor("output", "SEEN", "INT32", [-1])
    + "max_batch_size: 2 sequence_batching { max_sequence_idle_microseconds: 60000000 direct {} }\n"
)
SOURCES = {
    "steps": ModelSource("steps", TWO_SLOTS),
    "silent": ModelSource("steps", TWO_SLOTS + "model_transaction_policy { decoupled: true }"),
}
STEPS = 5


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), SOURCES) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    settings = {"models": {name: {"probe": "off"} for name in SOURCES}}
    settings["limits"] = {"max_queued_requests": 60}
    with Gateway(tmp_path_factory.mktemp("gateway"), triton, **settings) as server:
        yield server


def send(gateway, model, sequence, step, values=1, last=STEPS - 1):
    """Returns once the gateway has read the request."""
    flags = {"sequence_id": sequence, "sequence_start": step == 0, "sequence_end": step == last}
    body = {"model": model, "inputs": {"X": [step] * values}, "parameters": flags}
    connection = open_request(gateway.port, body)
    wait_for(lambda: not unread(connection), every=0.001)
    return connection


def unread(connection):
    """The bytes in the kernel's queues, at both ends of the connection."""
    port = f":{connection.getsockname()[1]:04X}"
    with open("/proc/net/tcp") as table:
        rows = [line.split() for line in table]
    sending = [int(row[4][:8], 16) for row in rows if row[1].endswith(port)]
    return sum(sending + [int(row[4][9:], 16) for row in rows if row[2].endswith(port)])


def answer(connection):
    with connection, contextlib.closing(http.client.HTTPResponse(connection)) as reply:
        reply.begin()
        return json.load(reply)


def assert_in_order(connections):
    for step, connection in enumerate(connections):
        body = answer(connection)
        assert body.get("responses", [body])[0].get("outputs") == {"SEEN": [*range(step + 1)]}, body


def test_more_sequences_than_slots(gateway):
    sent = [[send(gateway, "steps", s, step) for s in range(1, 9)] for step in range(STEPS)]
    for connections in zip(*sent, strict=True):
        assert_in_order(connections)


def test_a_small_step_does_not_overtake_a_large_one_that_is_being_decoded(gateway):
    sizes = [3_000_000, 1, 100_000, 1, 1]
    assert_in_order([send(gateway, "steps", "big", *each) for each in enumerate(sizes)])


def slow_to_parse(**fields):
    """Each of its strings takes a turn of a loop in Python."""
    return json.dumps({"id": ["\n"] * 750_000, **fields}).encode()


@pytest.mark.parametrize("parameters", [{}, {"sequence_id": "another"}], ids=["none", "another"])
def test_a_step_does_not_wait_for_large_bodies_that_are_not_of_its_sequence(gateway, parameters):
    body = slow_to_parse(model="steps", parameters=parameters)
    large = [open_request(gateway.port, body) for _ in range(4)]
    wait_for(lambda: not any(map(unread, large)))
    assert answer(send(gateway, "steps", "quick", 0, last=0))["outputs"] == {"SEEN": [0]}
    answered = select.select(large, [], [], 0)[0]
    assert all('"id" must be a string' in answer(each)["error"] for each in large)
    assert len(answered) < len(large)


@pytest.mark.parametrize("key", ["sequence_id", "sequence\\u005fid"])
def test_a_small_step_does_not_overtake_one_that_waits_to_be_parsed(gateway, key):
    ahead = [open_request(gateway.port, slow_to_parse()) for _ in range(2)]  # take both threads
    wait_for(lambda: not any(map(unread, ahead)))
    flags = {"sequence_id": "late", "sequence_start": True}
    body = json.dumps({"model": "steps", "inputs": {"X": [0] * 2_000_000}, "parameters": flags})
    first = open_request(gateway.port, body.replace("sequence_id", key).encode())
    wait_for(lambda: not unread(first), every=0.001)
    assert_in_order([first, *(send(gateway, "steps", "late", step) for step in range(1, STEPS))])
    assert all("error" in answer(each) for each in ahead)


def test_a_model_may_wait_for_the_next_step_before_it_answers(gateway):
    assert_in_order([send(gateway, "silent", 1, step) for step in range(STEPS)])


def test_waiting_steps_are_limited_and_a_hang_up_frees_the_next(gateway):
    holders = ["a", "b"]
    for sequence in holders:
        assert "outputs" in answer(send(gateway, "steps", sequence, 0))
    waiting = [send(gateway, "steps", "c", step, last=59) for step in range(60)]
    refused = answer(send(gateway, "steps", "c", 60))
    assert refused["code"] == "overloaded" and "max_queued_requests" in refused["error"]
    for connection in waiting[1:-1]:
        connection.close()
    wait_for(lambda: gateway.metric("requests_total", model="steps", code="cancelled") == 58)
    for sequence in holders:
        assert "outputs" in answer(send(gateway, "steps", sequence, 1, last=1))
    assert [answer(waiting[n])["outputs"]["SEEN"] for n in (0, -1)] == [[0], [0, 59]]
