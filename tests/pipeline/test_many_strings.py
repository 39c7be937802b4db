"""BYTES elements can only be found one after another, which must not hold the event loop."""

import pytest

from gateway.tensors.offload import MANY
from gateway.tensors.tensor import pack_elements
from tests.support import repository as models
from tests.support.client import binary_outputs, binary_request
from tests.support.instrumented import Instrumented
from tests.support.servers import Triton

pytestmark = pytest.mark.slow

COUNT = 60_000


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strings")
    echo = models.ModelSource("echo", "max_batch_size: 2\n" + models.both("T", "BYTES", [-1]))
    with (
        Triton(folder / "triton", {"echo": echo}) as triton,
        Instrumented(folder, triton) as server,
    ):
        yield server


def test_in_an_output_that_comes_through_shared_memory(gateway):
    before, data = gateway.count("bytes_elements_on_the_loop"), pack_elements([b"ab"] * COUNT)
    request = binary_request({"T": ("BYTES", (1, COUNT), data)})
    for _ in range(2):  # the first reply tells the gateway how much room the output needs
        reply = gateway.http.post("/v2/models/echo/infer", **request)
        assert binary_outputs(reply.headers, reply.content)["T"][2] == data
    assert gateway.metric("shm_requests_total") == 2
    assert gateway.count("bytes_elements_on_the_loop") - before <= MANY


@pytest.mark.parametrize("rows", [3, 61])
def test_in_a_batch_that_is_split(gateway, rows):
    before = gateway.count("bytes_elements_on_the_loop")
    texts = [[str(row * column) for column in range(COUNT // rows)] for row in range(rows)]
    assert (
        gateway.infer("echo", {"T": texts}, {"X-Split-Batch": "true"}).json()["outputs"]["T"]
        == texts
    )
    assert gateway.count("bytes_elements_on_the_loop") - before <= MANY
