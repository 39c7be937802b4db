"""Runs containers' commands as plain processes, each host on a loopback address of its own."""

import json
import os
import random
import re
import shlex
import subprocess
from pathlib import Path

import httpx

from gateway.supervisor.local_triton import _SCRATCH, _find_triton
from tests.support.servers import Server

ROOT = Path(__file__).parents[2]
GPU = ("-f", "docker-compose.yml", "-f", "deploy/compose.gpu.yml")
# Patient, for a busy machine; and it keeps no connection to a server that a check restarts.
HTTP = httpx.Client(timeout=60, verify=False, limits=httpx.Limits(max_keepalive_connections=0))
IMPATIENT = {"GATEWAY_HEALTH__HUNG_AFTER_MS": "2000", "GATEWAY_HEALTH__RESTART_AFTER_MS": "500"}


def run(*command, **options):
    """Returns the output of a command that must succeed."""
    options.setdefault("cwd", ROOT)
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def compose_services(*options, **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    text = run("docker-compose", *options, "config", "--format=json", env=environment)
    return json.loads(text)["services"]


def as_command(health_check):
    """From any of the forms that a Compose file may have."""
    kind, *words = ["CMD-SHELL", health_check] if isinstance(health_check, str) else health_check
    return ["sh", "-c", *words] if kind == "CMD-SHELL" else words


def new_address():
    pick = random.SystemRandom().randrange
    return f"127.{pick(1, 255)}.{pick(256)}.{pick(1, 255)}"


def readdress(text, own, hosts):
    """Rewrites a container's own addresses, and the names of the others."""
    text = re.sub(r"\b(0\.0\.0\.0|127\.0\.0\.1)\b", own, text)
    return re.sub(rf"\b({'|'.join(hosts)})(?=:\d)", lambda name: hosts[name[1]], text)


def bare_tritonserver(folder, *flags):
    """A folder with the real binary as `tritonserver`, as in NVIDIA's image."""
    folder.mkdir()
    command, env, fill = _find_triton()
    fill(folder)
    command = [word.replace(_SCRATCH, str(folder)) for word in command]
    variables = [f"{name}={env[name]}" for name in ("PATH", "LD_LIBRARY_PATH")]
    script = folder / "bin/tritonserver"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\nexec env {shlex.join([*variables, *command, *flags])} "$@"\n')
    script.chmod(0o755)
    return script.parent


class Container(Server):
    def __init__(self, folder, command, env, address, hosts, mounts=None):
        self.address, self._hosts, self._mounts = address, hosts, mounts or {}
        env = {name: self.translate(value) for name, value in env.items()}
        super().__init__(folder, map(self.translate, command), env)

    def translate(self, word):
        for target, source in self._mounts.items():
            word = re.sub(rf"(^|=){re.escape(target)}", rf"\g<1>{source}", word)
        return readdress(word, self.address, self._hosts)

    def passes(self, probe):
        command = list(map(self.translate, probe))
        return subprocess.run(command, env=self.env, capture_output=True).returncode == 0


class ComposeService(Container):
    def __init__(self, folder, name, service, hosts, programs):
        """`programs` is the folder that stands in for the image's PATH."""
        mounts = {}
        for volume in service["volumes"]:
            if volume["type"] == "bind":
                mounts[volume["target"]] = volume["source"]
            elif volume["target"] != "/dev/shm":
                mounts[volume["target"]] = folder / volume["source"]
        env = {**service.get("environment", {}), "PATH": f"{programs}:{os.environ['PATH']}"}
        super().__init__(folder / name, service["command"], env, hosts[name], hosts, mounts)
        self._health_check = as_command(service["healthcheck"]["test"])

    def healthy(self):
        return self.passes(self._health_check)

    def start(self):
        self.launch().wait_until(self.healthy)
        return self
