"""The package as users install it, outside the checkout. `make check-package` runs this."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import repository as models
from tests.support.servers import Gateway, Triton, wait_for
from tests.support.signs import noise, split

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.timeout(1200)


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def install(folder, *arguments):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", *arguments)
    return folder / "bin"


def test_the_wheel_alone_serves_with_the_newest_numpy(tmp_path, monkeypatch):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
    monkeypatch.chdir(tmp_path)
    tools = install(tmp_path / "venv", next(tmp_path.glob("dist/*.whl")))
    installed = run(tools / "pip", "freeze")
    assert "numpy==2." in installed and "pytriton" not in installed

    with Triton(tmp_path / "triton", {"signs": models.SIGNS, "echo": models.ECHO}) as triton:
        gateway = Gateway(tmp_path / "gateway", triton)
        gateway.command = [tools / "triton-gateway", "serve"]
        with gateway:
            inputs = {"BF16": [[0.1, "NaN"]], "FP16": [[0.1] * 500], "UINT64": [[2**64 - 1]]}
            assert gateway.infer("echo", inputs).json()["outputs"] == inputs
            split(gateway, noise(0))

    refusal = subprocess.run([tools / "triton-gateway", "triton"], capture_output=True, text=True)
    assert refusal.returncode == 1 and "`local` extra" in refusal.stderr


def test_the_demo_runs_from_a_git_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Older releases of pip refuse a URL without a host.
    tools = install(tmp_path / "venv", f"triton-gateway[local] @ git+file://localhost{ROOT}")
    demo = Gateway(tmp_path / "demo")
    demo.command = [tools / "triton-gateway", "demo"]
    with demo:
        wait_for(lambda: "curl localhost" in demo.log())
        body = demo.log().split(" -d '")[1].split("'")[0]
        assert demo.http.post("/infer", content=body).json()["outputs"]
