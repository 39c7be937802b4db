"""What the next caller finds in a slot, and when there must be no next caller."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support.client import arrays, assert_error, fp32_request
from tests.support.servers import wait_for

COUNT = 100_000
SECRET = np.float32(1234.5678)


def send(gateway, value, **fields):
    request = fp32_request(np.full(COUNT, value, np.float32), **fields)
    return gateway.http.post("/v2/models/puppet/infer", **request)


def copies_of(value, gateway):
    """How many tensors full of this value are in the worker's regions."""
    (worker,) = gateway.workers()
    maps = Path(f"/proc/{worker.pid}/maps").read_text()
    found = 0
    for region in set(re.findall(r"/dev/shm/triton-gateway-\S+", maps)):
        with contextlib.suppress(FileNotFoundError):  # an idle one may go at any time
            found += Path(region).read_bytes().count(value.tobytes())
    return found / COUNT


def test_an_outputs_place_holds_nothing_of_the_caller_before(triton, gateway):
    """Or a backend that writes less than it declares would hand those bytes out."""
    control = triton.control("puppet")
    for value in (1, SECRET):  # the first shows how large the output is
        assert (arrays(send(gateway, value))["Y"] == value).all()
    assert copies_of(SECRET, gateway) == 2
    with ThreadPoolExecutor() as pool:
        control.set("hang")
        try:
            reply = pool.submit(send, gateway, 2, id="next-in-the-slot")
            wait_for(lambda: "next-in-the-slot" in control.lines())
            assert copies_of(SECRET, gateway) == 0
        finally:
            control.clear("hang")
    assert (arrays(reply.result())["Y"] == 2).all()


@pytest.mark.parametrize(
    ("order", "status", "code", "kept"),
    [
        ({"status": "INTERNAL"}, 502, "model_error", True),
        ({"status": "CANCELLED"}, 400, "model_error", False),
        ({"status": "UNAVAILABLE", "message": "Received RST_STREAM"}, 503, "model_error", False),
    ],
    ids=["finished", "may still run", "may be lost"],
)
def test_a_region_is_kept_only_if_the_error_shows_that_triton_is_done(
    gateway, order, status, code, kept
):
    mark, shared = np.float32(4321.8765), gateway.metric("shm_requests_total")
    assert send(gateway, 1).status_code == 200
    assert gateway.metric("shm_requests_total") == shared + 1
    assert_error(send(gateway, mark, parameters=order), status, code)
    assert copies_of(mark, gateway) == kept
