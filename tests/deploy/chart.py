"""Renders the chart, and runs the containers of its pods as plain processes."""

import base64
import json
import os
import re
import sys
from pathlib import Path

import yaml

from tests.deploy.stack import HTTP, Container, run

CHART = "deploy/chart"
PROGRAMS = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


class Objects(list):
    def all(self, kind):
        return {each["metadata"]["name"]: each for each in self if each["kind"] == kind}

    def one(self, kind):
        [found] = self.all(kind).values()
        return found

    def pods(self):
        owners = self.all("Deployment") | self.all("StatefulSet")
        return {name: owner["spec"]["template"] for name, owner in owners.items()}

    def container(self, name):
        """The name of its pod's owner, the pod's spec, and the container's."""
        [found] = [
            (owner, pod["spec"], each)
            for owner, pod in self.pods().items()
            for each in pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
            if each["name"] == name
        ]
        return found

    def content(self, kind, name):
        data = self.all(kind)[name]["data"]
        return {k: base64.b64decode(v).decode() if kind == "Secret" else v for k, v in data.items()}

    def variables(self, container):
        """As the kubelet works them out."""
        found = {}
        for each in self.container(container)[2].get("env", ()):
            if secret := each.get("valueFrom", {}).get("secretKeyRef"):
                found[each["name"]] = self.content("Secret", secret["name"])[secret["key"]]
            else:
                found[each["name"]] = expand(each.get("value", ""), found)
        return found

    def mount(self, container, folder):
        """Makes the container's config and data folders. Returns each by its path in there."""
        _, pod, spec = self.container(container)
        volumes = {each["name"]: each for each in pod.get("volumes", ())}
        mounts = {}
        for each in spec["volumeMounts"]:
            if "emptyDir" not in (volume := volumes.get(each["name"], {})):
                made = mounts[each["mountPath"]] = folder / each["name"]
                made.mkdir(parents=True, exist_ok=True)
                for source in volume.get("projected", {}).get("sources", ()):
                    [(kind, named)] = source.items()
                    for file, text in self.content(
                        kind[0].upper() + kind[1:], named["name"]
                    ).items():
                        (made / file).write_bytes(text.encode())
        return mounts


def expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda name: variables.get(name[1], name[0]), text)


def parse(text):
    return Objects(filter(None, yaml.load_all(text, yaml.CSafeLoader)))


def render(values=None, *options, release="triton-gateway"):
    """`values` is a dict, or the text of a values file."""
    text = values if isinstance(values, str) else json.dumps(values or {})
    return parse(run("helm", "template", release, CHART, "--values=-", *options, input=text))


def kustomize(folder):
    return parse(run("kubectl", "kustomize", Path("deploy/kubernetes", folder)))


class PodContainer(Container):
    def __init__(self, objects, name, folder, hosts, env=None):
        """`hosts` gives each pod's owner an address."""
        owner, _, self._spec = objects.container(name)
        variables = objects.variables(name) | {"PATH": PROGRAMS}
        command = [expand(word, variables) for word in self._spec["command"]]
        mounts = objects.mount(name, folder)
        super().__init__(folder / name, command, variables, hosts[owner], hosts, mounts)
        self.env |= env or {}

    def probe(self, kind):
        probe = self._spec[f"{kind}Probe"]
        if "exec" in probe:
            return self.passes(probe["exec"]["command"])
        ports = {port["name"]: port["containerPort"] for port in self._spec["ports"]}
        get = probe["httpGet"]
        url = f"{get.get('scheme', 'HTTP')}://{self.address}:{ports[get['port']]}{get['path']}"
        return HTTP.get(url).is_success

    def start(self):
        self.launch().wait_until(lambda: self.probe("startup"))
        return self
