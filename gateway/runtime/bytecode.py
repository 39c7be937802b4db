"""Compiles Python models before Triton loads them.

Otherwise the load itself writes `__pycache__`. At the model's next load, Triton takes that for a
change, and replaces the versions that are running. That ends their sequences.
"""

import compileall
import contextlib
from pathlib import Path

_DEPTH = 4  # a model's folder may hold a whole environment


def compile_models(repository: str, name: str = "") -> None:
    """All models, unless one is named. What cannot be read, compiled or written is skipped."""
    with contextlib.suppress(OSError):
        for folder in [Path(repository, name)] if name else Path(repository).iterdir():
            if not folder.name.startswith("."):
                compileall.compile_dir(folder, _DEPTH, quiet=2)
