import pytest

from gateway.supervisor.host import why_unsupported, why_unsupported_here


@pytest.mark.parametrize(
    ("machine", "cause", "fix"),
    [
        (("Darwin", ("", ""), (3, 12), True), "only on Linux", "docker compose up"),
        (("Linux", ("glibc", "2.31"), (3, 12), True), "glibc 2.31", "--triton HOST"),
        (("Linux", ("", ""), (3, 12), True), "another C library", "--triton HOST"),
        (("Linux", ("glibc", "2.41"), (3, 13), True), "this is 3.13", "PYTHON=python3.12"),
        (("Linux", ("glibc", "2.36"), (3, 11), False), "shared libpython", "libpython3.11"),
    ],
)
def test_a_machine_that_cannot_run_triton_is_told_why_and_what_to_do(machine, cause, fix):
    assert cause in why_unsupported(*machine)
    assert fix in why_unsupported(*machine)


def test_this_machine_can():
    assert why_unsupported_here() is None
