import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

SPLIT = {"X-Split-Batch": "true"}

MODELS = {
    "total": models.total(),
    "two_slots": models.total(slots=2),
    "batching": models.puppet("max_batch_size: 4 dynamic_batching {}"),
    "pair": models.puppet("max_batch_size: 1", instances=2),
    "ragged": models.ModelSource("longest", models.both("X", "FP32", [-1]) + "max_batch_size: 2"),
}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("first"), MODELS) as server:
        yield server


@pytest.fixture(scope="module")
def alone(first, tmp_path_factory):
    limits = {"max_collected_bytes": 10_000}
    with Gateway(tmp_path_factory.mktemp("alone"), first, limits=limits) as server:
        server.http.headers.update(SPLIT)
        yield server


def step(gateway, sequence, x, start=False, end=False, model="total"):
    parameters = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
    return gateway.infer(model, {"X": x}, {"Connection": "close"}, parameters=parameters)


def state(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"]["TOTAL"][0], reply.json()["outputs"]["PID"][0]


def test_a_sequence_needs_an_id_and_a_start(alone):
    assert_error(alone.infer("total", {"X": 1}), 400, "invalid_request", "sequence_id")
    assert_error(step(alone, "unseen", 1), 400, "invalid_request", "START flag")
    reply = step(alone, 1, list(range(9)), start=True)
    assert_error(reply, 400, "invalid_request", "keeps state", "cannot be split")


def test_live_sequences_finish_while_new_ones_wait_for_their_slots(alone):
    def run(sequence):
        steps = [step(alone, sequence, 1, n == 0, n == 3, "two_slots") for n in range(4)]
        return [state(reply)[0] for reply in steps]

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(run, range(1, 21))) == [[1, 2, 3, 4]] * 20


def test_sequences_stay_put_as_replicas_come_and_are_told_when_theirs_goes(first, alone, tmp_path):
    ids = [*range(1, 9), *(f"s{number}" for number in range(8))]
    old = {f"old-{sequence}": None for sequence in ids}
    for sequence in old:
        old[sequence] = state(step(alone, sequence, 1, start=True))[1]
    with (
        Triton(tmp_path / "second", {"total": models.total()}) as second,
        Gateway(tmp_path / "a", first, second, workers=2) as a,
        Gateway(tmp_path / "b", second, first) as b,
    ):
        wait_for(lambda: a.metric("replica_up") == b.metric("replica_up") == 2)
        for sequence, home in old.items():  # begun before `second` was added
            assert state(step(a, sequence, 2, end=True)) == (3, home)

        homes = {sequence: state(step(a, sequence, 1, start=True))[1] for sequence in ids}
        assert len(set(homes.values())) == 2
        for total, gateway in zip((2, 3, 4), itertools.cycle((b, a))):
            for sequence in ids:
                assert state(step(gateway, sequence, 1)) == (total, homes[sequence])

        # An older sequence of the same id, on the replica that survives, must never be reached.
        survivor = next(iter(old.values()))
        doomed = [sequence for sequence in ids if homes[sequence] != survivor]
        state(step(alone, doomed[0], 1000, start=True))
        second.stop()
        wait_for(lambda: a.metric("replica_up") == 1)
        for sequence in ids:
            if sequence in doomed:
                for _ in range(2):
                    assert_error(step(a, sequence, 1), 502, "replica_lost", "sequence_start")
                assert state(step(a, sequence, 7, start=True)) == (7, survivor)
            else:
                assert state(step(a, sequence, 1)) == (5, survivor)


def test_a_large_batch_is_split_and_joined_in_order(gateway):
    texts = [f"sentence {'é' * (n % 7)}{n}" for n in range(1001)]
    vectors = [[n, -n] for n in range(1001)]
    reply = gateway.infer("batch", {"TEXT": texts, "VECTOR": vectors}, SPLIT)
    assert reply.json()["outputs"] == {"TEXT": [[text] for text in texts], "VECTOR": vectors}


def test_pieces_that_finish_out_of_order_are_joined_in_order(alone):
    rows = [[100], [0], [1], [2]]
    reply = alone.infer("pair", {"X": rows}, parameters={"sleep_x_ms": True})
    assert reply.json()["outputs"]["Y"] == rows


def test_a_large_batch_lets_others_in_and_has_one_deadline(first, alone):
    control, rows = first.control("batching"), {"X": [[1]] * 400}
    with ThreadPoolExecutor() as pool:
        large = pool.submit(alone.infer, "batching", rows, id="large", parameters={"sleep_ms": 30})
        wait_for(lambda: "large" in control.lines())
        assert alone.infer("batching", {"X": [1]}, id="small").status_code == 200
        assert large.result().status_code == 200
    assert "large" in control.lines()[control.lines().index("small") + 2 :]
    reply = alone.infer("batching", rows, id="late", timeout_ms=200, parameters={"sleep_ms": 30})
    assert reply.status_code in (429, 504)
    wait_for(lambda: alone.metric("inflight_requests") == 0)
    assert control.lines().count("late") < 20


def test_a_piece_that_fails_or_does_not_fit_fails_the_request(first, alone):
    first.control("batching").set("picky")
    rows = {"X": [[1]] * 8 + [[0]] * 4 + [[1]] * 388}
    reply = alone.infer("batching", rows, id="spoilt", parameters={"sleep_ms": 10})
    first.control("batching").clear("picky")
    assert_error(reply, 502, "model_error", "all zeros")
    wait_for(lambda: alone.metric("inflight_requests") == alone.metric("queued_bytes") == 0)
    assert first.control("batching").lines().count("spoilt") < 50  # of 100 pieces
    reply = alone.infer("ragged", {"X": [[1]] * 3000})
    assert_error(reply, 413, "too_large", "limits.max_collected_bytes")
    reply = alone.infer("ragged", {"X": [[1, 1], [1, 1], [1, 0]]})
    assert_error(reply, 400, "invalid_request", "cannot be joined", "at most 2 items")
    entry = {"name": "X", "datatype": "FP32", "shape": [3, 1], "data": [1, 1, 1]}
    reply = alone.http.post("/v2/models/ragged/infer", json={"inputs": [entry]})
    assert reply.json()["outputs"][0]["shape"] == [3, 1]
