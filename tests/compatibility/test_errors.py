import pytest

from tests.compatibility.record import assert_holds, read

pytestmark = pytest.mark.slow

ERRORS = read("errors")


@pytest.mark.parametrize("cause", ERRORS)
def test_error(aftermath, cause):
    reply = aftermath.replies[cause]
    found = {"status": reply.status_code, "headers": dict(reply.headers), "body": reply.json()}
    assert_holds(found, ERRORS[cause])
    assert_holds(reply.json(), {"error": "<text>", "request_id": reply.headers["x-request-id"]})
