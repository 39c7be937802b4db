import pytest
from grpc import StatusCode

from gateway.tensors.model import Model
from gateway.tensors.tensor import Request
from gateway.triton import failures
from gateway.triton.failures import ConfigMismatch, NotSent, ProcessGone


def classify(status, text, model, connected):
    return failures.classify(
        status, text, Model(model, "1", {}, {}), Request([], id="a"), connected
    )


@pytest.mark.parametrize(
    ("status", "text", "code"),
    [
        (StatusCode.UNAVAILABLE, "Socket closed", "replica_lost"),
        (StatusCode.INTERNAL, "Internal error from Core", "replica_lost"),
        (StatusCode.INTERNAL, "RuntimeError: Internal error from Core", "model_error"),
    ],
)
def test_a_broken_connection_is_not_blamed_on_the_model(status, text, code):
    assert classify(status, text, "m", connected=True).code == code


def test_a_request_that_a_stopping_triton_did_not_accept_may_go_anywhere():
    """The words of 2.58. `NotSent` is tried on another replica even where retries are off."""
    text = "GRPC server is shutting down and has stopped accepting new requests."
    for status in (StatusCode.UNAVAILABLE, None):
        assert type(classify(status, text, "m", connected=True)) is NotSent
    passed_on = classify(StatusCode.UNAVAILABLE, f"helper said: {text}", "m", connected=True)
    assert passed_on.code == "model_error"


@pytest.mark.parametrize("name", ["'m_0_0' ", ""], ids=["2.51", "newer"])
def test_a_dead_process_is_recognised_with_or_without_its_name(name):
    text = f"Failed to process the request(s), message: Stub process {name}is not healthy."
    assert type(classify(StatusCode.INTERNAL, text, "m", connected=True)) is ProcessGone


def test_a_refusal_inside_an_ensemble_is_not_taken_for_a_stale_config():
    """Earlier steps have run, so the request must not be sent again."""
    text = "[request id: a] unexpected shape for input 'X' for model 'm'. Expected [2], got [1]"
    assert type(classify(StatusCode.INVALID_ARGUMENT, text, "m", True)) is ConfigMismatch
    in_a_step = classify(StatusCode.INVALID_ARGUMENT, f"in ensemble 'e', {text}", "e", True)
    assert not isinstance(in_a_step, ConfigMismatch)
