"""The steps of a sequence reach Triton in the order of their arrival, without waiting callers."""

import contextlib
import http.client
import json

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
