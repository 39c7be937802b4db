"""Under compose, a hung Triton exits, so that its restart policy starts it again."""

import sys
from pathlib import Path

import pytest

from tests.deploy.stack import (
    GPU,
    HTTP,
    IMPATIENT,
    ComposeService,
    bare_tritonserver,
    compose_services,
    new_address,
)
from tests.support.repository import Control, puppet, write_repository
from tests.support.servers import is_running, wait_for

PROGRAMS = Path(sys.executable).parent


def regions(processes):
    """The Python backend's files in /dev/shm, under whichever prefix."""
    mapped = {each.path for process in processes for each in process.memory_maps()}
    return [Path(path) for path in mapped if path.startswith("/dev/shm/triton_python_backend_")]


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
        flags = [f"--{port}-address={hosts['triton']}" for port in ("http", "grpc", "metrics")]
        programs = f"{bare_tritonserver(tmp_path / 'image', *flags)}:{PROGRAMS}"
        command = services["triton"]["command"]
        command[:] = [word.replace("triton-models_", prefix) for word in command]
    assert services["triton"]["restart"] == "unless-stopped"
    services["gateway"]["environment"] |= IMPATIENT
    triton = ComposeService(tmp_path, "triton", services["triton"], hosts, programs)
    gateway = ComposeService(tmp_path, "gateway", services["gateway"], hosts, PROGRAMS)
    control = Control(repository, "puppet")

    with triton, gateway:
        family = triton.family()
        files = regions(family)
        assert files and all(file.exists() for file in files)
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
