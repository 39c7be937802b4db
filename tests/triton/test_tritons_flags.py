"""Flags that change how Triton may be asked about its models."""

import os
import re
import signal

import numpy as np
import pytest

from tests.doctor.test_doctor import examine
from tests.health import faults
from tests.support import repository as models
from tests.support.client import assert_error, fp32_request
from tests.support.repository import ModelSource, tensor, write_model, write_repository
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

X = {"X": [1.0]}
HEADER, SECRET = "triton-grpc-protocol-admin", "0123-hush"
EVERYTHING = "health,metadata,inference,shared-memory,model-config,model-repository,statistics"
SOURCES = {"plain": models.puppet(), "counter": models.counter()}
AROUND_PRE = ModelSource(
    None,
    "max_batch_size: 4\n"
    + tensor("input", "X", "FP32", [-1])
    + tensor("output", "Y", "FP32", [-1])
    + """ensemble_scheduling { step {
      model_name: "pre" model_version: -1
      input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" }
    } }""",
)


def restricted(folder, protocols):
    return Triton(
        folder / "triton", SOURCES, f"--grpc-restricted-protocol={protocols}:admin={SECRET}"
    )


def test_namespaces(tmp_path):
    pre = models.puppet("max_batch_size: 4 dynamic_batching {}")
    other = write_repository(tmp_path / "other", {"pre": pre, "second": AROUND_PRE})
    flags = f"--model-repository={other}", "--model-namespacing=true"
    flags += "--model-control-mode=poll", "--repository-poll-secs=1"
    sources = {"pre": pre, "first": AROUND_PRE, "plain": models.puppet()}
    with (
        Triton(tmp_path / "triton", sources, *flags) as triton,
        Gateway(tmp_path, triton, health=faults.QUICK) as gateway,
    ):
        models.Control(other, "pre").set("nonsense")
        for name, y in {"plain": 1, "first": 1, "second": 2}.items():
            assert gateway.infer(name, X).json()["outputs"]["Y"] == [y]
            for page in ("", "/config", "/stats", "/ready"):
                assert gateway.http.get(f"/v2/models/{name}{page}").status_code == 200
        assert_error(gateway.infer("pre", X), 400, "invalid_request", "ambiguous")
        listed = gateway.http.get("/v2/models/stats").json()["model_stats"]
        assert [entry["name"] for entry in listed] == ["first", "plain", "second"]
        code, rows = examine(tmp_path / "doctor", triton)
        assert code == 0 and rows["model pre"].startswith("note several repositories")

        write_model(tmp_path / "draft/models", "later", faults.RELUCTANT)
        (tmp_path / "draft/models/later").rename(other / "later")
        models.Control(other, "later").folder.mkdir()
        wait_for(lambda: triton.request("GET", "/v2/models/later/ready").is_success)
        assert gateway.infer("later", X).status_code == 200

        triton.control("pre").set("hang")
        faults.wait_for_state(gateway, "first", "hung")
        assert gateway.infer("second", X).status_code == 200


def test_triton_metadata_opens_every_call_and_is_never_shown(tmp_path):
    settings = {"triton_metadata": {HEADER.upper(): SECRET}, "log": {"level": "debug"}}
    with (
        restricted(tmp_path, EVERYTHING) as triton,
        Gateway(tmp_path, triton, **settings) as gateway,
    ):
        gateway.http.headers[HEADER] = SECRET
        assert len(gateway.infer("counter").json()["responses"]) > 0
        large = fp32_request(np.zeros(100_000))
        assert gateway.http.post("/v2/models/plain/infer", **large).status_code == 200
        assert gateway.metric("shm_requests_total") == 1
        pages = ["/v2", "/v2/models/plain", "/v2/models/plain/config", "/v2/models/stats"]
        pages += ["/models", "/health/deep", "/metrics"]
        shown = [gateway.http.get(page).raise_for_status().text for page in pages]
        code, rows = examine(tmp_path / "doctor", triton, **settings)
        assert code == 0
        assert SECRET not in repr(
            [shown, rows, gateway.log(), [p.cmdline() for p in gateway.family()]]
        )


@pytest.mark.parametrize(
    ("protocols", "metadata"),
    [("statistics,model-config", {}), ("model-config", {HEADER: "wrong"}), ("inference", {})],
)
def test_without_it_the_log_and_doctor_name_the_cause(tmp_path, protocols, metadata):
    triton = restricted(tmp_path, protocols)
    gateway = Gateway(tmp_path, triton, triton_metadata=metadata).start(ready=False)
    try:
        with triton:
            (line,) = wait_for(lambda: faults.messages(gateway, "triton_metadata"))
            assert HEADER in line and gateway.status("ready") == 503
            code, rows = examine(tmp_path / "doctor", triton, triton_metadata=metadata)
    finally:
        gateway.__exit__()
    assert code == 1
    assert re.match(f"failed .*restricted.*fix: .*{HEADER}.*triton_metadata", rows[triton.address])


def test_a_key_with_capitals_cannot_be_sent_and_doctor_says_so(tmp_path):
    flag = f"--grpc-restricted-protocol=statistics:Admin={SECRET}"
    with Triton(tmp_path / "triton", {}, flag) as triton:
        code, rows = examine(tmp_path / "doctor", triton, triton_metadata={HEADER: SECRET})
    assert code == 1
    assert re.match(f"failed .*fix: .*lower case.*{HEADER}", rows[triton.address])


def test_inference_and_health_need_none_of_tritons_readiness_calls(tmp_path):
    """Newer Tritons run a model's own code for those, and word a dead process differently there."""
    with (
        restricted(tmp_path, "health,metadata,model-repository") as triton,
        Gateway(tmp_path, triton, health=faults.QUICK) as gateway,
    ):
        assert gateway.infer("plain", X).status_code == 200
        assert_error(gateway.http.get("/v2/models/plain"), 503, "unavailable", "triton_metadata")
        code, rows = examine(tmp_path / "doctor", triton)
        assert code == 0 and re.match("note .*triton_metadata", rows[triton.address])
        os.kill(triton.control("plain").pids()[0], signal.SIGKILL)
        faults.wait_for_state(gateway, "plain", "failed")
