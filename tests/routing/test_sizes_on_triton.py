"""A split batch's pieces, and the order of small and large requests, on a real Triton."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.health import faults
from tests.support.repository import ModelSource, both
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

CONFIG = "max_batch_size: 64\n" + both("X", "INT32", [-1]) + both("TEXT", "BYTES", [1])


@pytest.fixture
def servers(tmp_path):
    with (
        Triton(tmp_path / "triton", {"m": ModelSource("by_value", CONFIG)}) as triton,
        Gateway(tmp_path, triton, models={"m": {"split": True, "probe": "off"}}) as gateway,
    ):
        yield triton.control("m"), gateway


def rows(count, width=1):
    texts = [["x" * (row % 5)] for row in range(count)]
    return {"X": [[row] * width for row in range(count)], "TEXT": texts}


def test_pieces_shrink_beside_a_hurried_caller_and_the_answer_is_the_same(servers):
    control, gateway = servers
    assert gateway.infer("m", rows(200)).json()["outputs"] == rows(200)
    assert sorted(map(int, control.lines())) == [8, 64, 64, 64]
    with faults.callers(1, lambda: gateway.infer("m", rows(1), timeout_ms=600), 0.2) as hurried:
        faults.wait_for_more(hurried, 1)
        assert gateway.infer("m", rows(300)).json()["outputs"] == rows(300)
    assert set(map(int, control.lines()[4:])) & {8, 16}


def test_a_small_request_passes_large_ones_that_came_before_it(servers):
    control, gateway = servers
    small, large = rows(1), rows(50, 2)
    for inputs in [large] * 3 + [small] * 3:
        assert gateway.infer("m", inputs).status_code == 200
    with ThreadPoolExecutor(5) as pool:
        for _ in range(5):
            pool.submit(gateway.infer, "m", large)
        wait_for(lambda: gateway.metric("queued_requests", model="m"))
        assert gateway.infer("m", small).status_code == 200
    assert control.lines()[-1] == "50"
