"""A reply is compressed only where that pays."""

import numpy as np
import pytest

from tests.support.client import arrays, fp32_request

NOISE = np.random.default_rng(0).random(150_000, np.float32)
UNASKED, ASKED = "gzip, deflate", "gzip"


@pytest.mark.parametrize(
    ("x", "binary", "accepted", "compressed"),
    [
        (NOISE, True, UNASKED, False),
        (NOISE, True, ASKED, False),
        (NOISE, False, UNASKED, False),
        (NOISE, False, ASKED, True),
        (NOISE.round(), True, UNASKED, True),
        (np.zeros(1000), False, UNASKED, True),
        (np.concatenate([np.zeros(2000), NOISE]), True, UNASKED, False),
        (np.zeros(4), False, UNASKED, False),
        (np.zeros(4), False, ASKED, True),
    ],
)
def test_what_is_compressed(gateway, x, binary, accepted, compressed):
    request = fp32_request(x, parameters={"binary_data_output": binary}, outputs=[{"name": "Y"}])
    request["headers"]["Accept-Encoding"] = accepted
    response = gateway.http.post("/v2/models/puppet/infer", **request)
    assert (response.headers.get("content-encoding") == "gzip") == compressed
    y = arrays(response)["Y"] if binary else response.json()["outputs"][0]["data"]
    assert np.array_equal(np.array(y, np.float32), x)
