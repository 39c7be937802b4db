"""Each `pip install` of the docs, with the pip that comes with this Python.

A dry run resolves and downloads, which is where an install can take minutes. check_installs.py
installs for real. `make check-package` runs both.
"""

import os
import re
import shlex
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOR_DEVELOPERS = {"dev", "fuzz", "test"}  # `make` installs these, with constraints.txt
# Unlike the time, this does not depend on the machine's load.
MAX_REJECTED = 10
BACKSTOP_SECONDS = 300

pytestmark = pytest.mark.timeout(1200)


def documented():
    """The arguments of each command. The docs also name extras without a command."""
    text = "\n".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    found = {
        tuple(shlex.split(m, comments=True)) for m in re.findall(r"pip install ([^`\n]+)", text)
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].keys() - FOR_DEVELOPERS
    return sorted(found | {(f".[{extra}]",) for extra in extras})


def rejected(log):
    """The file of each version that pip has tried and given up."""
    lines = re.findall(r"^Reporter\.rejecting_candidate\(.*\n", log, re.M)
    return [re.findall(r"Candidate\('\S*/([^/ ']+)", line)[-1] for line in lines]


def resolve(pip, arguments, log):
    """pip's exit code and output. It is stopped as soon as it has passed a limit."""
    env = {**os.environ, "PIP_RESOLVER_DEBUG": "1"}
    env.pop("PYTHONPATH", None)
    command = [pip, "install", "--dry-run", "--progress-bar=off", *arguments]
    give_up_at = time.monotonic() + BACKSTOP_SECONDS
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=ROOT, env=env, stdout=file, stderr=file) as process,
    ):
        while process.poll() is None:
            if time.monotonic() > give_up_at or len(rejected(log.read_text())) > MAX_REJECTED:
                process.kill()
            time.sleep(1)
    return process.returncode, log.read_text()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A dry run leaves the environment fresh, so all share one."""
    folder = tmp_path_factory.mktemp("documented")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    with ThreadPoolExecutor(2) as pool:
        yield {
            arguments: pool.submit(resolve, folder / "bin/pip", arguments, folder / f"{number}.log")
            for number, arguments in enumerate(documented())
        }


@pytest.mark.parametrize("arguments", documented(), ids=" ".join)
def test_pip_finds_the_versions_without_a_long_search(runs, arguments):
    code, log = runs[arguments].result()
    assert len(rejected(log)) <= MAX_REJECTED, f"align their bounds: {sorted(set(rejected(log)))}"
    lines = [line for line in log.splitlines() if not line.startswith("Reporter.")]
    assert code == 0, f"it failed, or took over {BACKSTOP_SECONDS} s:\n" + "\n".join(lines[-20:])
    assert "Reporter.pinning(" in log, "this pip does not report its tries"
