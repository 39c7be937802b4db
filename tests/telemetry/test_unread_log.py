"""A log that nobody reads stops nothing, and every line is either written or counted."""

import json
import sys

import pytest

from gateway.telemetry.log_writer import MAX_WAITING_BYTES
from tests.support.log_pipe import LogPipe
from tests.support.repository import ModelSource, tensor, write_repository
from tests.support.servers import Gateway, wait_for

pytestmark = pytest.mark.slow

FAILURES = 400
FAIL = {"status": "INTERNAL", "message": "x" * 4000}  # together, more than the gateway keeps


@pytest.fixture
def pipe(tmp_path):
    with LogPipe(tmp_path) as pipe:
        yield pipe


def flood(gateway):
    for index in range(FAILURES):
        headers = {"X-Request-Id": f"r{index}", "Connection": "close"}  # reaches every worker
        assert gateway.infer("puppet", {"X": [1]}, headers, parameters=FAIL).status_code == 502
    wait_for(lambda: gateway.metric("log_lines_dropped_total"))


def catch_up(gateway, pipe):
    """Reads until the warnings account for every dropped line. Returns the lines and that count."""

    def reported():
        return sum(line.get("dropped", 0) for line in pipe.read())

    wait_for(lambda: reported() == gateway.metric("log_lines_dropped_total"))
    return pipe.read(), reported()


@pytest.mark.parametrize("server", ["serve", "uvicorn"])
def test_every_request_is_answered_and_the_newest_lines_are_kept(triton, tmp_path, pipe, server):
    gateway = Gateway(tmp_path, triton, prefix=pipe.prefix, workers=2, log={"every_request": True})
    if server == "uvicorn":
        gateway.command = [*pipe.prefix, sys.executable, "-m", "uvicorn", "--log-level=error"]
        gateway.command += ["--factory", "gateway.app:create_app", f"--port={gateway.port}"]
    with gateway:
        assert gateway.metric("log_lines_dropped_total") == 0
        flood(gateway)
        lines, dropped = catch_up(gateway, pipe)
    kept = [line for line in lines if line["message"] == "request"]
    assert f"r{FAILURES - 1}" in [line["request_id"] for line in kept]
    assert len(kept) < FAILURES <= len(kept) + dropped <= FAILURES + 10  # a few are about health
    in_the_pipe = 64 * 1024
    assert 0.9 < sum(len(json.dumps(line)) for line in kept) / (MAX_WAITING_BYTES + in_the_pipe) < 1


def test_workers_are_replaced_and_the_gateway_stops_while_the_pipe_is_full(triton, tmp_path, pipe):
    with Gateway(tmp_path, triton, prefix=pipe.prefix, log={"every_request": True}) as gateway:
        flood(gateway)
        dropped = gateway.metric("log_lines_dropped_total")
        (worker,) = gateway.workers()
        worker.kill()
        wait_for(lambda: gateway.infer("puppet", {"X": [1]}).status_code == 200)
        assert gateway.metric("log_lines_dropped_total") >= dropped
        assert gateway.stop() == 0


def test_a_reader_that_has_gone_costs_only_the_lines(triton, tmp_path, pipe):
    with Gateway(tmp_path, triton, prefix=pipe.prefix) as gateway:
        pipe.close()
        assert gateway.infer("puppet", {"X": [1]}).status_code == 200
        wait_for(lambda: gateway.metric("log_lines_dropped_total"))
        assert gateway.stop() == 0


def test_a_model_that_prints_is_not_stopped_either(tmp_path, pipe):
    config = tensor("input", "X", "FP32", [1]) + tensor("output", "Y", "FP32", [1])
    repository = write_repository(tmp_path, {"chatty": ModelSource("chatty", config)})
    arguments = ["serve", "--model-repository", repository]
    with Gateway(tmp_path, arguments=arguments, prefix=pipe.prefix) as gateway:
        assert gateway.infer("chatty", {"X": [3000]}).json()["outputs"] == {"Y": [3000]}
        wait_for(lambda: gateway.metric("log_lines_dropped_total") > 1000)
        wait_for(lambda: any(line["message"].startswith("chat 2999 ") for line in pipe.read()))
        lines, dropped = catch_up(gateway, pipe)
    assert sum(line["message"].startswith("chat ") for line in lines) + dropped >= 3000


def test_the_last_words_reach_a_pipe(triton, tmp_path, pipe):
    with Gateway(tmp_path, triton, prefix=pipe.prefix) as gateway:
        assert gateway.stop() == 0
    assert "shutting down" in [line["message"] for line in pipe.read()]
