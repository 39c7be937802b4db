"""Whether this machine can run the embedded Triton.

`make` runs this file before anything is installed, so it uses the standard library alone.
"""

from __future__ import annotations

import platform
import sys
import sysconfig
from pathlib import Path

_ALTERNATIVES = (
    "run `docker compose up`, or install the gateway alone (`pip install .`) and point it at "
    "a Triton elsewhere: `triton-gateway serve --triton HOST:8001`"
)


def libpython_folder() -> Path | None:
    name = f"libpython{sysconfig.get_python_version()}.so.1.0"
    folders = (Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib"), Path(sys.base_prefix, "lib"))
    return next((folder for folder in folders if (folder / name).exists()), None)


def why_unsupported(
    system: str, libc: tuple[str, str], python: tuple[int, int], has_libpython: bool
) -> str | None:
    """Why the embedded Triton cannot run on such a machine, with the fix. None if it can."""
    version = ".".join(map(str, python))
    if system != "Linux":
        return f"the embedded Triton runs only on Linux, and this is {system}: {_ALTERNATIVES}"
    if libc[0] != "glibc" or tuple(map(int, libc[1].split(".")[:2])) < (2, 35):
        found = " ".join(libc).strip() or "another C library"
        return (
            f"the embedded Triton needs glibc 2.35 or later, and this has {found}: {_ALTERNATIVES}"
        )
    if not (3, 11) <= python <= (3, 12):
        return (
            f"the embedded Triton needs Python 3.11 or 3.12, and this is {version}: "
            f"install 3.12 and run `make run PYTHON=python3.12`, or {_ALTERNATIVES}"
        )
    if not has_libpython:
        return (
            f"the embedded Triton needs a shared libpython, and this Python has none: install it "
            f"(`apt install libpython{version}`, `dnf install python{version}-libs`), "
            "or use a Python built with --enable-shared"
        )
    return None


def why_unsupported_here() -> str | None:
    python = sys.version_info[:2]
    return why_unsupported(
        platform.system(), platform.libc_ver(), python, libpython_folder() is not None
    )


if __name__ == "__main__":
    problem = why_unsupported_here()
    sys.exit(problem and f"triton-gateway: {problem}")
