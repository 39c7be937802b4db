"""`doctor` tells what it could not verify from what passed, and `--strict` fails on it."""

import re

import pytest

from tests.health import lifelike
from tests.support.servers import Gateway, Triton

pytestmark = pytest.mark.slow

PROBE = {"needs_64": {"probe": {"inputs": lifelike.SIGNAL}}}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    sources = {"plain": lifelike.checked(), "needs_64": lifelike.checked(fewest=64)}
    with Triton(tmp_path_factory.mktemp("triton"), sources) as server:
        yield server


def examine(folder, triton, *arguments, **settings):
    """The exit code, and the output on one line."""
    doctor = Gateway(folder, triton, arguments=("doctor", *arguments), **settings).launch()
    try:
        return doctor.process.wait(90), " ".join(doctor.log().split())
    finally:
        doctor.__exit__()


@pytest.mark.parametrize(("arguments", "expected"), [((), 0), (("--strict",), 1)])
def test_a_model_that_always_raises_could_not_be_verified(triton, tmp_path, arguments, expected):
    triton.control("plain").set("broken")
    try:
        code, output = examine(tmp_path, triton, *arguments, models=PROBE)
    finally:
        triton.control("plain").clear("broken")
    assert code == expected, output
    assert re.search("model plain could not verify .*illegal memory.*models.plain.probe", output)
    assert "model needs_64 passed" in output


def test_strict_passes_when_every_model_is_verified(triton, tmp_path):
    code, output = examine(tmp_path, triton, "--strict", models=PROBE)
    assert code == 0, output
    assert "could not verify" not in output
