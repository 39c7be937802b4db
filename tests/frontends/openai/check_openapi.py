"""Schemathesis on these routes, with models that fit them. `make fuzz` runs this."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.frontends.openai.setting import MODELS


@pytest.mark.timeout(1800)
def test_no_generated_request_gets_a_500_or_an_undocumented_answer(gateway, tmp_path):
    shared = (Path(__file__).parents[2] / "fuzz/schemathesis.toml").read_text()
    (config := tmp_path / "config.toml").write_text(shared.replace('"echo"', str([*MODELS])[1:-1]))
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "--no-color",
        "--config-file",
        config,
    ]
    command += ["run", f"{gateway.url}/openapi.json", "--include-tag", "OpenAI"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0
    assert gateway.metric("requests_total", code="internal") == 0
    for model in ("embed", "bert", "cross", "vllm", "trtllm"):  # so that it got past the checks
        assert gateway.metric("requests_total", model=model, code="ok") > 0, model
