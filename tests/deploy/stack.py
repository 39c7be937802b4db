"""Runs containers' commands as plain processes, each host on a loopback address of its own."""

import json
import os
import random
import re
import subprocess
from pathlib import Path

import httpx

from tests.support.servers import Server

ROOT = Path(__file__).parents[2]
GPU = ("-f", "docker-compose.yml", "-f", "deploy/compose.gpu.yml")
# Patient, for a busy machine; and it keeps no connection to a server that a check restarts.
HTTP = httpx.Client(timeout=60, limits=httpx.Limits(max_keepalive_connections=0))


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


def new_address():
    pick = random.SystemRandom().randrange
    return f"127.{pick(1, 255)}.{pick(256)}.{pick(1, 255)}"


def readdress(text, own, hosts):
    """Rewrites a container's own addresses, and the names of the others."""
    text = re.sub(r"\b(0\.0\.0\.0|127\.0\.0\.1)\b", own, text)
    return re.sub(rf"\b({'|'.join(hosts)})(?=:\d)", lambda name: hosts[name[1]], text)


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
        self._health_check = service["healthcheck"]["test"][1:]

    def healthy(self):
        return self.passes(self._health_check)

    def start(self):
        self.launch().wait_until(self.healthy)
        return self
