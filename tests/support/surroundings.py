"""Faults around a gateway: its temporary folder, its open files, and stopped processes."""

import contextlib
import resource
import shutil
import subprocess
from pathlib import Path

import psutil


def own_tmpdir(folder):
    """The options for a Gateway whose TMPDIR is small. None if this machine does not allow that."""
    (path := folder / "tmp").mkdir(parents=True)
    mount = 'mount -t tmpfs -o size=64m tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, path]
    works = subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return {"prefix": prefix, "env": {"TMPDIR": str(path)}} if works else None


def _tmpdir(gateway):
    return Path(f"/proc/{gateway.process.pid}/root{gateway.env['TMPDIR']}")


@contextlib.contextmanager
def full_tmpdir(gateway):
    with contextlib.suppress(OSError), open(filler := _tmpdir(gateway) / "filler", "wb", 0) as file:
        for _ in range(65):
            file.write(bytes(2**20))
    assert shutil.disk_usage(_tmpdir(gateway)).free == 0
    try:
        yield
    finally:
        filler.unlink()


def wipe_tmpdir(gateway):
    for path in _tmpdir(gateway).iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextlib.contextmanager
def no_more_files(*processes):
    """What they have open stays open."""
    limits = {each: each.rlimit(resource.RLIMIT_NOFILE) for each in processes}
    try:
        for process, (_, hard) in limits.items():
            process.rlimit(resource.RLIMIT_NOFILE, (3, hard))
        yield
    finally:
        for process, before in limits.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_NOFILE, before)


@contextlib.contextmanager
def stopped(process):
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):  # the gateway may have killed it
            process.resume()
