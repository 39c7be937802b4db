"""Where a reply contradicts the model's config, the reply is believed."""

import json

import numpy as np
import pytest

from tests.support.client import arrays, assert_error, fp32_request
from tests.support.repository import ModelSource, tensor
from tests.support.servers import Gateway, Triton

pytestmark = pytest.mark.slow

LARGE = 50_000  # floats: enough for shared memory


def shaped(max_batch, dims):
    tensors = tensor("input", "X", "FP32", [1]) + tensor("output", "Y", "FP32", dims)
    return ModelSource("shaped", f"max_batch_size: {max_batch}\n{tensors}")


SOURCES = {
    "boxes": shaped(1, [-1, 4]),
    "fours": shaped(4, [4]),
    "fixed": shaped(0, [LARGE]),
    "fixed_once": shaped(0, [LARGE]),
    "growing": shaped(0, [-1]),
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), SOURCES) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    settings = {
        name: {"probe": "off", "retry": name != "fixed_once", "split": True} for name in SOURCES
    }
    with Gateway(tmp_path_factory.mktemp("gateway"), triton, models=settings) as server:
        yield server


def infer(gateway, model, x, shape, **more):
    return gateway.infer(model, {"X": x}, parameters={"shape": json.dumps(shape), **more})


def shape_of(response):
    assert response.status_code == 200, response.text
    return np.shape(response.json()["outputs"]["Y"])


@pytest.mark.parametrize("shape", [["n", 4], [1, "n", 4]], ids=["no batch axis", "as declared"])
def test_an_item_has_the_same_rank_for_every_count(gateway, shape):
    for count in (1, 2, 5):
        assert shape_of(infer(gateway, "boxes", count, shape)) == (count, 4)
        assert shape_of(infer(gateway, "boxes", [count] * 3, shape)) == (3, count, 4)


def test_one_row_that_fits_the_config_is_a_batch_of_one(gateway):
    assert [shape_of(infer(gateway, "fours", count, ["n", 4])) for count in (1, 2)] == [
        (4,),
        (2, 4),
    ]


def test_pieces_that_cannot_be_joined_are_refused(gateway):
    for x, shape, more, why in [
        ([1, 2], ["n", 4], {}, "FP32 [1, 4] and FP32 [2, 4]"),
        ([1, 2], [1, 1, 4], {"odd_datatype": True}, "FP64 [1, 1, 4] and FP32 [1, 1, 4]"),
    ]:
        assert_error(infer(gateway, "boxes", x, shape, **more), 400, "invalid_request", why)


def test_one_answer_for_a_whole_piece_is_not_taken_for_one_for_each_item(gateway, triton):
    before = len(triton.control("fours").lines())
    assert_error(infer(gateway, "fours", [1] * 400, [4]), 400, "invalid_request", "no batch axis")
    assert len(triton.control("fours").lines()) - before < 10
    assert shape_of(infer(gateway, "fours", [1] * 6, ["rows", 3])) == (6, 3)


def run_large(gateway, triton, model, counts):
    """Returns how often the model ran."""
    before = len(triton.control(model).lines())
    for count in counts:
        request = fp32_request(np.array([count]), parameters={"shape": '["n"]'})
        y = arrays(gateway.http.post(f"/v2/models/{model}/infer", **request))["Y"]
        assert y.shape == (count,) and (y == count).all()
    return len(triton.control(model).lines()) - before


def test_a_wrong_size_in_the_config_costs_one_run(gateway, triton):
    assert run_large(gateway, triton, "fixed", [2 * LARGE] * 10) == 11
    assert gateway.metric("shm_requests_total", model="fixed") == 9


def test_a_model_that_may_not_run_twice_is_served_despite_a_wrong_size(gateway, triton):
    assert run_large(gateway, triton, "fixed_once", [2 * LARGE] * 3) == 3


def test_guesses_that_keep_missing_are_given_up(gateway, triton):
    counts = [int(LARGE * 1.4**power) for power in range(10)]
    assert run_large(gateway, triton, "growing", counts) == 12
