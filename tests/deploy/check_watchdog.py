"""Under compose, a hung Triton exits, so that its restart policy starts it again."""

import shlex
import sys
from pathlib import Path

import pytest

from gateway.supervisor.local_triton import _SCRATCH, _find_triton
from tests.deploy.stack import GPU, HTTP, ComposeService, compose_services, new_address
from tests.support.repository import Control, puppet, write_repository
from tests.support.servers import is_running, wait_for

PROGRAMS = Path(sys.executable).parent
RESERVED = "triton_python_backend_shm_region_"
IMPATIENT = {"GATEWAY_HEALTH__HUNG_AFTER_MS": "2000", "GATEWAY_HEALTH__RESTART_AFTER_MS": "500"}


def bare_tritonserver(folder, address):
    """A folder with the real binary as `tritonserver`, as in NVIDIA's image."""
    folder.mkdir()
    command, env, fill = _find_triton()
    fill(folder)
    command = [word.replace(_SCRATCH, str(folder)) for word in command]
    command += [f"--{port}-address={address}" for port in ("http", "grpc", "metrics")]
    variables = [f"{name}={env[name]}" for name in ("PATH", "LD_LIBRARY_PATH")]
    script = folder / "bin/tritonserver"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\nexec env {shlex.join([*variables, *command])} "$@"\n')
    script.chmod(0o755)
    return f"{script.parent}:{PROGRAMS}"


@pytest.mark.parametrize("image", ["ours", "nvidia"])
def test_a_hung_triton_exits_and_serves_again_once_restarted(image, tmp_path):
    repository = write_repository(tmp_path, {"puppet": puppet()})
    hosts = {"triton": new_address(), "gateway": new_address()}
    prefix = f"triton-models-{hosts['triton']}_"  # this /dev/shm is not ours alone
    if image == "ours":
        services, programs = compose_services(), PROGRAMS
        services["triton"]["command"].append(str(repository))
    else:
        services = compose_services(*GPU, MODEL_REPOSITORY=str(repository))
        programs = bare_tritonserver(tmp_path / "image", hosts["triton"])
        command = services["triton"]["command"]
        command[:] = [word.replace("triton-models_", prefix) for word in command]
    assert services["triton"]["restart"] == "unless-stopped"
    services["gateway"]["environment"] |= IMPATIENT
    triton = ComposeService(tmp_path, "triton", services["triton"], hosts, programs)
    gateway = ComposeService(tmp_path, "gateway", services["gateway"], hosts, PROGRAMS)
    control = Control(repository, "puppet")

    with triton, gateway:
        family, files = triton.family(), list(Path("/dev/shm").glob(f"{RESERVED}{prefix}*"))
        assert files or image == "ours"
        assert triton.process.poll() is None  # though it began with no gateway to ask
        control.set("hang")
        assert triton.process.wait(60) == 1
        assert "answers 503; killing Triton" in triton.log()
        wait_for(lambda: not any(map(is_running, family)))

        control.clear("hang")
        triton.start()
        wait_for(gateway.healthy)
        request = {"model": "puppet", "inputs": {"X": [7]}}
        reply = HTTP.post(f"http://{hosts['gateway']}:8080/infer", json=request)
        assert reply.json()["outputs"]["Y"] == [7]
        assert not any(file.exists() for file in files)
