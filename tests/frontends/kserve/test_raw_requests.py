"""A body with no JSON is served, or refused, by both ports alike."""

import pytest

from tests.support.client import assert_error
from tests.support.ports import Ports, meaning
from tests.support.repository import PARAMETERS, ModelSource, both
from tests.support.servers import FEW_THREADS, Gateway, Triton

pytestmark = pytest.mark.slow

BATCHED = "max_batch_size: 4\n"
OPTIONAL = "optional: true"
TWO_STRINGS = b"\1\0\0\0a\3\0\0\0bcd"  # each with its length, as in a binary tensor
BODIES = [b"", b"\1", b"\1\0", b"\1\0\1", b"\1\0\0\0", b"\2\0\0\0ab", TWO_STRINGS]
ALL = {len(body) for body in BODIES}


def echo(datatype, dims, batched="", more=""):
    return ModelSource("echo", batched + both("X", datatype, dims, more))


# Each model, and the sizes of the bodies that it takes.
CASES = {
    "string": (echo("BYTES", [1]), ALL),
    "string_batched": (echo("BYTES", [1], BATCHED), ALL),
    "string_of_rank_two": (echo("BYTES", [1, 1]), ALL),
    "strings": (echo("BYTES", [-1]), set()),
    "strings_batched": (echo("BYTES", [-1], BATCHED), set()),
    "strings_in_a_row": (echo("BYTES", [1, -1]), set()),
    "two_strings": (echo("BYTES", [2]), set()),
    "string_grid": (echo("BYTES", [-1, -1]), set()),
    "pair": (echo("INT16", [2]), {4}),
    "pair_batched": (echo("INT16", [2], BATCHED), {4}),  # three pairs are not taken for a batch
    "pairs": (echo("INT16", [-1, 2]), {0, 4, 12}),
    "numbers_batched": (echo("FP16", [-1], BATCHED), {0, 2, 4, 6, 12}),
    "number_grid": (echo("UINT8", [-1, -1]), set()),
    "optional": (echo("FP32", [-1], more=OPTIONAL), {0, 4, 12}),
    "two_inputs": (echo("UINT8", [-1], both("Y", "UINT8", [-1], OPTIONAL)), set()),
    "no_input": (PARAMETERS, set()),
}


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    models = {name: source for name, (source, _) in CASES.items()}
    with (
        Triton(tmp_path_factory.mktemp("triton"), models, FEW_THREADS) as triton,
        Gateway(tmp_path_factory.mktemp("gateway"), triton) as gateway,
    ):
        yield Ports(gateway, triton)


def send(ports, model, body):
    headers = {"Inference-Header-Content-Length": "0"}
    return ports.ask("POST", f"/v2/models/{model}/infer", content=body, headers=headers)


@pytest.mark.parametrize("model", CASES)
def test_both_ports_agree(ports, model):
    for body in BODIES:
        ours, theirs = send(ports, model, body)
        status = 200 if len(body) in CASES[model][1] else 400
        assert [ours.status_code, theirs.status_code] == [status, status], body
        if status == 200:
            assert meaning(ours) == meaning(theirs)
            assert meaning(ours)["outputs"][0]["binary"].endswith(body)


@pytest.mark.parametrize(
    ("model", "phrase"),
    [
        ("strings", "needs dims of [1], not [-1]; describe the input in JSON"),
        ("two_strings", "needs dims of [1], not [2]"),
        ("pairs", "INT16 [-1, 2] takes a multiple of 4 bytes, but 3 were sent"),
        ("pair", "takes 4 bytes, but 3 were sent"),
    ],
)
def test_a_refusal_names_the_input_and_the_cause(ports, model, phrase):
    ours, _ = send(ports, model, b"abc")
    assert_error(ours, 400, "invalid_request", phrase)
    assert 'input "X"' in ours.json()["error"]
