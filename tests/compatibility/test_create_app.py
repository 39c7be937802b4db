"""`create_app` under other servers, and with a user's own routes."""

import sys

import pytest

from tests.compatibility.record import FOLDER, assert_holds
from tests.support.client import assert_error
from tests.support.servers import Gateway, wait_for

pytestmark = pytest.mark.slow

KEY = {"Authorization": "Bearer first-key"}
X = {"X": [1]}
EXTENDED = "tests.compatibility.extended_app"


def under(command, folder, triton):
    gateway = Gateway(folder, triton, auth={"api_keys_file": str(FOLDER / "keys.txt")})
    gateway.command = [sys.executable, "-m", *command.format(port=gateway.port).split()]
    return gateway


@pytest.fixture(scope="module")
def extended(triton, tmp_path_factory):
    command = f"uvicorn --factory {EXTENDED}:wrapped --port {{port}}"
    with under(command, tmp_path_factory.mktemp("extended"), triton) as server:
        yield server


@pytest.mark.parametrize(
    "command",
    [
        "uvicorn --factory gateway.app:create_app --port {port}",
        "gunicorn -k uvicorn_worker.UvicornWorker -b 127.0.0.1:{port} --no-control-socket"
        " gateway.app:create_app()",
    ],
    ids=["uvicorn", "gunicorn"],
)
def test_it_runs_under(command, triton, tmp_path):
    with under(command, tmp_path, triton) as gateway:
        assert gateway.infer("puppet", X, KEY).json()["outputs"]["Y"] == [1]


def test_it_is_a_fastapi_with_a_document_and_runs_under_testclient(triton, tmp_path):
    script = under(EXTENDED, tmp_path, triton).launch()
    try:
        assert script.process.wait(90) == 0, script.log()
    finally:
        script.__exit__()


@pytest.mark.parametrize("path", ["/decorated", "/included", "/mounted/page"])
def test_added_routes_need_the_key_and_get_a_request_id(extended, path):
    assert_error(extended.http.get(path), 401, "unauthorized")
    reply = extended.http.get(path, headers={"X-Request-Id": "r1", **KEY})
    assert (reply.text, reply.headers["x-request-id"]) == ("own", "r1")


def test_added_middleware_follows_the_key_check_and_outer_middleware_sees_all(extended):
    def seen(reply):
        return reply.status_code, "x-inner" in reply.headers, "x-outer" in reply.headers

    assert seen(extended.http.get("/decorated", headers=KEY)) == (200, True, True)
    assert seen(extended.http.get("/models", headers=KEY)) == (200, True, True)
    assert seen(extended.http.get("/models")) == (401, False, True)
    assert seen(extended.infer("puppet", X, KEY)) == (200, False, True)
    generated = extended.http.post("/v2/models/puppet/generate", json=X, headers=KEY)
    assert seen(generated) == (200, False, True)


def test_a_bug_is_a_500_and_one_on_the_loop_is_logged_with_its_traceback(extended):
    # uvicorn drops the connection after an exception, so it must not be used again.
    reply = extended.http.get("/bug", headers={"Connection": "close", **KEY})
    assert_error(reply, 500, "internal")
    wait_for(lambda: "ZeroDivisionError" in extended.log())
    assert_holds(extended.log_lines(), [{"level": "error", "traceback": "~Traceback"}])
