"""`doctor` finds each fault, and says how to fix it."""

import re

import pytest

from tests.health import faults
from tests.support import repository as models
from tests.support.servers import Gateway, Triton, free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    sources = {"plain": models.puppet(), "picky": models.puppet()}
    server = Triton(tmp_path_factory.mktemp("triton"), sources)
    server.control("picky").set("cut off")
    with server:
        yield server


def examine(folder, *tritons, arguments=(), **settings):
    """The exit code, and {check: the rest of its row, fix included}."""
    doctor = Gateway(folder, *tritons, arguments=("doctor", *arguments), **settings).launch()
    try:
        code = doctor.process.wait(90)
    finally:
        doctor.__exit__()
    print(doctor.log())
    rows = [row.partition("  ") for row in re.split(r"\n(?=\S)", doctor.log())]
    return code, {check: " ".join(rest.split()) for check, _, rest in rows}


def test_a_sound_set_up_passes_and_says_what_it_could_not_verify(triton, tmp_path):
    code, rows = examine(tmp_path, triton)
    assert code == 0
    assert list(rows)[:3] == ["CHECK", "config", triton.address]
    assert rows[triton.address].startswith("passed Triton 2.")
    assert rows["model plain"].startswith("passed healthy")
    assert re.match("could not verify .*database.*fix: .*models.picky.probe", rows["model picky"])
    assert rows["shared memory"].startswith("passed Triton opens")


def test_each_fault_comes_with_a_fix(triton, tmp_path):
    http, nobody = f"127.0.0.1:{triton.http_port}", f"127.0.0.1:{free_port()}"
    settings = {"plain": {"probe": {"inputs": {"X": [1]}, "outputs": {"Y": [2]}}}}
    health = {"required_models": ["plane"]}
    code, rows = examine(tmp_path, triton, http, nobody, models=settings, health=health)
    assert code == 1
    assert re.match("failed this is an HTTP port.*fix: .*gRPC port", rows[http])
    assert re.match("failed .*fix: start Triton", rows[nobody])
    assert re.match('failed .*output "Y".*fix: ', rows["model plain"])
    assert re.match("failed .*absent fix: .*plain", rows["model plane"])


def test_a_bad_config_is_a_fault(tmp_path):
    code, rows = examine(tmp_path, timeout_sm=5)
    assert code == 1
    assert re.match("failed .*timeout_sm.*timeout_ms", rows["config"])


def test_a_repository_is_tried_on_a_triton_of_its_own(tmp_path):
    sources = {"plain": models.puppet(), "bad": faults.RELUCTANT}
    repository = models.write_repository(tmp_path, sources)
    models.Control(repository, "bad").set("broken")
    arguments = ("--model-repository", repository, "--", "--exit-on-error=false")
    code, rows = examine(tmp_path, arguments=arguments)
    assert code == 1
    assert rows["model plain"].startswith("passed healthy")
    assert re.match("failed failed to load: .*the weights are missing", rows["model bad"])
