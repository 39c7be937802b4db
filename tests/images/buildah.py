"""Builds and runs the Dockerfile's images with buildah, with no daemon and no registry."""

import os
import re
import shutil
import signal
import ssl
from pathlib import Path

import psutil

from tests.deploy.stack import ROOT, as_command, readdress, run
from tests.support.servers import Server

_PYTHON = "python3,python3-venv,libpython3.11,python-is-python3"
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


class Buildah:
    def __init__(self, folder):
        self._folder = folder
        self.command = ["buildah", "--storage-driver=vfs", f"--root={folder}/images"]
        self.command += [f"--runroot={folder}/run"]

    def __call__(self, *arguments):
        return run(*self.command, *arguments).strip()

    def make_base_image(self):
        """Debian 12 and its Python 3.11, under the name of the Dockerfile's base image."""
        name = re.search(r"^FROM (\S+)", (ROOT / "deploy/Dockerfile").read_text(), re.M)[1]
        root = self._folder / "debian"
        run("debootstrap", "--variant=minbase", f"--include={_PYTHON}", "bookworm", root)
        # The host's, so that a package mirror which it trusts works in the build too.
        shutil.copy(
            ssl.get_default_verify_paths().cafile or _CERTIFICATES, f"{root}{_CERTIFICATES}"
        )
        container = self("from", "scratch")
        self("add", container, root, "/")
        variables = [f"--env={name}={_CERTIFICATES}" for name in ("PIP_CERT", "SSL_CERT_FILE")]
        self("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", *variables, container)
        self("commit", "--rm", container, f"docker.io/library/{name}")
        shutil.rmtree(root)

    def build(self, build):
        """`build` is that section of a Compose service. Returns a container of the image."""
        tag = f"localhost/{build['target']}"
        options = "--isolation=chroot", "--pull-never", f"--target={build['target']}", f"-t{tag}"
        self("build", *options, f"--file={build['dockerfile']}", build["context"])
        return self("from", "--pull-never", tag)


class Service(Server):
    """It shares the host's network, so each service gets a loopback address of its own."""

    def __init__(self, buildah, folder, name, service, hosts):
        self.address, container = hosts[name], buildah.build(service["build"])
        image = Path(buildah("mount", container))
        options = [f"--user={service['user']}", "--isolation=chroot", "--cap-drop=all"]
        for mount in (*service["volumes"], *(f"{name}-tmp:{each}" for each in service["tmpfs"])):
            source, target, *_ = mount.split(":")
            if not source.startswith(".") and not (folder / source).exists():
                _make_volume(folder / source, like=image / target[1:])
            where = ROOT / source if source.startswith(".") else folder / source
            options.append(f"--volume={where}:{target}")
        variables = {k: v for k, v in os.environ.items() if k.startswith("HF_HUB_")}
        for key, value in (variables | service.get("environment", {})).items():
            value = re.sub(r"\$\{\w+:?-(.*?)\}", r"\1", str(value))
            options.append(f"--env={key}={readdress(value, self.address, hosts)}")

        def inside(words):
            words = [readdress(word, self.address, hosts) for word in words]
            return [*buildah.command, "run", *options, container, "--", *words]

        super().__init__(folder / name, inside(service["command"].split()))
        self.health_check = inside(as_command(service["healthcheck"]["test"]))

    def main_process(self):
        """The one that Compose would signal."""
        return next(each for each in self.family() if "buildah" not in each.cmdline()[0])

    def stop(self, how=signal.SIGTERM):
        family = self.family() if self.process.poll() is None else []
        try:
            if family:
                self.main_process().send_signal(how)
            return self.process.wait(45)
        finally:
            for each in psutil.wait_procs(family, 1)[1]:
                each.kill()


def _make_volume(folder, like):
    """As in Docker, a new volume takes the owner of the image's folder."""
    folder.mkdir()
    if like.exists() and like.stat().st_uid:
        os.chown(folder, like.stat().st_uid, like.stat().st_gid)
    else:
        folder.chmod(0o1777)
