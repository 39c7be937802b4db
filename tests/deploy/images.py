"""Follows the Dockerfile's install steps without a container engine."""

import os
import shutil
import sys
from pathlib import Path

from tests.deploy.stack import ROOT, run


def instructions(target):
    """Those of a stage, after those of the stages that it is built on."""
    stages = {}
    for line in (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "").splitlines():
        verb, _, rest = line.partition(" ")
        if verb == "FROM":
            parent, _, name = rest.split()
            steps = stages[name] = list(stages.get(parent, []))
        elif verb.isupper():
            steps.append((verb, rest))
    return stages[target]


def install(target, folder):
    """Returns the bin folder of the environment that this image would hold."""
    copy = next(rest for verb, rest in instructions(target) if verb == "COPY")
    stage, inside, _ = copy.removeprefix("--from=").split()
    source, venv = folder / "src", folder / "venv"
    source.mkdir()
    path = f"{venv}/bin:{Path(sys.base_prefix, 'bin')}:{os.environ['PATH']}"
    in_context = (ROOT / ".dockerignore").read_text().split()
    for verb, rest in instructions(stage):
        if verb == "COPY":
            *names, destination = rest.split()
            for name in names:
                assert f"!{name}" in in_context, f".dockerignore leaves out {name}"
                duplicate = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
                duplicate(ROOT / name, source / destination)
        elif verb == "RUN":
            env = {**os.environ, "PATH": path, "PIP_COMPILE": "false"}
            run("sh", "-c", rest.replace(inside, str(venv)), cwd=source, env=env)
    shutil.rmtree(source)  # the final image has no source either
    return venv / "bin"
