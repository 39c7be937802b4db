"""Whatever Triton or a model says, the caller gets valid JSON or one of the gateway's errors."""

import io
import json
import random

import pytest
from google.protobuf.message import DecodeError
from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from gateway.errors import ModelError
from gateway.frontends.kserve.codec import V2Codec
from gateway.supervisor.triton_log import TritonLog
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request, pack_elements
from gateway.triton import failures, wire
from tests.support.damage import ROUNDS, SPLINTERS, splice

ERRORS = [
    b"[request id: a] Failed to process the request(s) for model instance 'm_0', message: "
    b"ValueError: no\n\nAt:\n  /srv/models/m/1/model.py(3): execute\n",
    b"This protocol is restricted, expecting header 'triton-grpc-protocol-Admin'",
    b"Request for unknown model: 'm' is not found",
    b"in ensemble 'e', Server is stopping",
]
LOG = (
    b'I0101 model_lifecycle.cc:473] "loading: m:1"\n'
    b"E0101 model_lifecycle.cc:654] \"failed to load 'm' version 1: Internal: no\\nmodule\"\n"
    b"Failed to preinitialize Python stub: Python model file not found in '/r/n/1/model.py'\n"
)
CALL = Model("m", "1", {}, {}), Request([], id="a")


def test_damaged_errors():
    rng, kinds = random.Random(0), set()
    for _ in range(ROUNDS):
        text = splice(rng.choice(ERRORS), rng, SPLINTERS).decode(errors="replace")
        status = rng.choice([None, *StatusCode])
        error = failures.classify(status, text, *CALL, rng.random() < 0.5)
        # Whatever the text, only these statuses can blame the caller, or say that nothing ran.
        if error.status == 400:
            assert status in (None, StatusCode.INVALID_ARGUMENT, StatusCode.UNIMPLEMENTED)
        if error.status in (429, 503):
            assert status in (None, StatusCode.UNAVAILABLE)
        assert len(error.message) < 1200 and "\n" not in error.message
        assert "/srv/models" not in json.loads(error.body("id"))["error"] or " /srv/" not in text
        kinds.add(type(error))
    assert {failures.Raised, failures.NotSent, failures.ModelGone} < kinds


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_damaged_log_lines(caplog):
    caplog.set_level("CRITICAL", "gateway")
    rng = random.Random(0)
    damaged = b"".join(splice(LOG, rng, SPLINTERS) for _ in range(ROUNDS))
    output = io.BytesIO(damaged + b"\nloading: last:1\nfailed to load 'last': why\n")
    log = TritonLog(output)
    while not output.closed:
        log.finish()
    assert 'model "last" failed to load: why' in log.report()
    assert "last" not in log.loading


def test_the_end_of_the_log_keeps_errors_beside_a_failed_load():
    output = io.BytesIO(LOG + b'E0101 cuda_utils.cc:9] "CUDA error: out of memory"\n')
    log = TritonLog(output)
    while not output.closed:
        log.finish()
    assert "CUDA error: out of memory" in log.report() and "loading: m:1" not in log.report()


def test_damaged_replies():
    valid = pb.ModelInferResponse(model_version="1")
    valid.parameters["p"].double_param = 0.5
    for datatype, data in ("BYTES", pack_elements([b"ab", b"\xff"])), ("FP16", bytes(4)):
        valid.outputs.add(name=datatype, datatype=datatype, shape=[1, 2])
        valid.raw_output_contents.append(data)
    codec, data = V2Codec("m", "", [b"{}"], None, 10), valid.SerializeToString()
    rng, answered, refused = random.Random(0), 0, 0
    for _ in range(ROUNDS):
        at = rng.randrange(len(data))  # in place, or protobuf itself would refuse nearly all
        try:
            message = pb.ModelInferResponse.FromString(
                data[:at] + rng.randbytes(1) + data[at + 1 :]
            )
            json.loads(b"".join(codec.encode(wire.from_message(message)).chunks))
            answered += 1
        except ModelError:
            refused += 1
        except DecodeError:
            pass
    assert min(answered, refused) > ROUNDS / 20
