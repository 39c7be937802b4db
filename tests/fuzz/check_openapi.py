"""Schemathesis on the OpenAPI document, against a real Triton. `make fuzz` runs this."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(1800)
def test_no_generated_request_gets_a_500_or_an_undocumented_answer(gateway, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "--no-color"]
    command += ["--config-file", Path(__file__).with_name("schemathesis.toml")]
    run = subprocess.run([*command, "run", f"{gateway.url}/openapi.json"], cwd=tmp_path)
    assert run.returncode == 0
    assert gateway.metric("requests_total", code="internal") == 0
    assert "Traceback" not in gateway.log()
    assert gateway.metric("requests_total", code="ok") > 100  # so that it got past the checks
    assert gateway.infer("puppet", {"X": [1]}).status_code == 200
