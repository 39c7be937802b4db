import pytest
from grpc import StatusCode

from gateway.triton.failures import classify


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
