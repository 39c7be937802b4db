"""One run of a Triton on this machine, which leaves nothing behind however it ends."""

import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path

from gateway.errors import SetupError
from gateway.runtime.bytecode import compile_models
from gateway.runtime.scratch import Scratch
from gateway.supervisor import host
from gateway.triton.shm import files

# Kills Triton's process group and removes its files once the script's stdin closes. The kernel
# closes that pipe even if this process is killed.
_CLEANUP_SCRIPT = 'read _; kill -9 "-$1"; sleep 0.2; rm -rf "$2" "$3" "$4"*'
# A model's code has no need of the gateway's passwords.
_SECRET = re.compile("GATEWAY_(STORE$|RATE_LIMIT_STORE$|TRITON_METADATA)", re.IGNORECASE)
_SCRATCH = "<scratch>"


def check_repository(repository: str) -> None:
    if "://" not in repository and not Path(repository).is_dir():
        raise SetupError(f"the model repository {repository} is not a folder; check the path")
    if Path(repository, "config.pbtxt").exists():
        raise SetupError(f"{repository} is one model; give the folder above it as the repository")


class LocalTriton:
    def __init__(self, repository: str, arguments: Sequence[str], *, capture: bool) -> None:
        check_repository(repository)
        compile_models(repository)
        with contextlib.ExitStack() as undo:
            command, environment, fill = _find_triton()
            scratch = str(undo.enter_context(contextlib.closing(Scratch(fill))).folder)
            command = [word.replace(_SCRATCH, scratch) for word in command]
            files.remove_orphans()
            owner = files.OwnedFile()
            undo.callback(owner.remove_with_companions)
            command += [
                f"--model-repository={repository}",
                f"--backend-config=python,shm-region-prefix-name={owner.companion_prefix}",
                *_client_shm_flag(command[0], environment, arguments),
                *arguments,
            ]
            # In a session of its own, so that Ctrl-C reaches Triton only after the drain.
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if capture else None,
                stderr=subprocess.STDOUT if capture else None,
                start_new_session=True,
            )
            companions = files.FOLDER / owner.companion_prefix
            to_remove = (str(self.process.pid), scratch, str(owner.path), str(companions))
            self._cleanup = subprocess.Popen(
                ["/bin/sh", "-c", _CLEANUP_SCRIPT, "cleanup", *to_remove],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._undo = undo.pop_all()

    def stop(self, grace: float) -> None:
        """Gives Triton `grace` seconds to exit, then kills it and its models' processes."""
        if grace:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(grace)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._cleanup.communicate()
        self._undo.close()


def _find_triton() -> tuple[list[str], dict[str, str], Callable[[Path], None]]:
    """Its command, its environment, and what puts its backends into the scratch folder."""
    environment = {name: text for name, text in os.environ.items() if not _SECRET.match(name)}
    if installed := shutil.which("tritonserver"):
        return [installed], environment, lambda _: None
    if problem := host.why_unsupported_here():
        raise SetupError(problem)
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        raise SetupError(
            "found no Triton to start: put `tritonserver` on PATH, or install the `local` extra "
            "(`pip install '.[local]'` in a clone)"
        )
    server = Path(package.origin).parent / "tritonserver"

    def fill(scratch: Path) -> None:
        backend = shutil.copytree(server / "backends/python", scratch / "python")
        stubs = server / "python_backend_stubs" / sysconfig.get_python_version()
        Path(shutil.copy(stubs / "triton_python_backend_stub", backend)).chmod(0o755)
        shutil.copytree(Path(__file__).with_name("onnxruntime"), scratch / "onnxruntime")

    def prepend(name: str, *folders: object) -> None:
        environment[name] = ":".join(str(f) for f in (*folders, environment.get(name)) if f)

    prepend("LD_LIBRARY_PATH", server.parents[1] / "nvidia_pytriton.libs", host.libpython_folder())
    prepend("PATH", Path(sys.executable).parent)  # Python models run the first python3 on PATH
    return [str(server / "bin/tritonserver"), f"--backend-directory={_SCRATCH}"], environment, fill


def _client_shm_flag(binary: str, environment: dict[str, str], given: Sequence[str]) -> list[str]:
    """Newer releases need this flag for shared memory, and older ones reject it."""
    flag = "--allow-client-shm"
    if any(argument.startswith(flag) for argument in given):
        return []
    try:
        usage = subprocess.run([binary, "--help"], env=environment, capture_output=True, timeout=3)
    except subprocess.TimeoutExpired:
        return []
    except OSError as error:
        raise SetupError(f"cannot run {binary}: {error.strerror}") from None
    return [f"{flag}=true"] if flag.encode() in usage.stdout + usage.stderr else []
