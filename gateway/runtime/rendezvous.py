"""Where a gateway's processes find their coordinator.

On Linux that is an abstract socket, which is in no folder that could fill up or be cleaned. Anyone
may connect to one, so both ends check who the other is. Elsewhere it is a socket in a private
folder.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import socket
import struct
import sys
from importlib.metadata import version

import psutil

from gateway.errors import SetupError
from gateway.runtime.scratch import private_folder

ABSTRACT = sys.platform == "linux"
_CREDENTIALS = struct.Struct("iII")


def private_name() -> str:
    return os.urandom(8).hex()


def name_shared_by_workers() -> str:
    """Workers of one gunicorn or uvicorn server have the same parent, command line and settings."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith("GATEWAY_"))
    # Two containers may share a network, and so the names of abstract sockets.
    container = os.stat("/proc/self/ns/pid").st_ino if os.path.exists("/proc/self/ns/pid") else 0
    same = os.getuid(), container, os.getppid(), sys.argv, variables, version("triton-gateway")
    return hashlib.sha256(repr(same).encode()).hexdigest()[:16]


def connect(name: str) -> socket.socket | None:
    """None if nobody listens."""
    with contextlib.ExitStack() as undo:
        connection = undo.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        if connection.connect_ex(_address(name)):
            return None
        if not is_ours(connection):
            raise SetupError(f"another user's process holds the socket triton-gateway-{name}")
        undo.pop_all()
        return connection


def listen(name: str) -> socket.socket | None:
    """None if another process was first. That is all there is to the election."""
    with contextlib.ExitStack() as stack:
        if not ABSTRACT:  # a socket's file outlasts its process
            folder = os.open(private_folder(), os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
            if live := connect(name):
                live.close()
                return None
            with contextlib.suppress(FileNotFoundError):
                os.unlink(_address(name))
        try:
            return socket.create_server(_address(name), family=socket.AF_UNIX, backlog=4096)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return None


def is_ours(connection: socket.socket) -> bool:
    return not ABSTRACT or bool(pid_behind(connection))


def pid_behind(connection: socket.socket) -> int:
    """0 if that is not known, or the process is another user's or another container's."""
    if not ABSTRACT:
        return 0
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(found)
    return int(pid) if uid == os.geteuid() else 0


def is_stopped(pid: int) -> bool:
    """By a signal. One that is only busy or starved may yet answer."""
    with contextlib.suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False


def _address(name: str) -> str:
    return f"\0triton-gateway-{name}" if ABSTRACT else str(private_folder() / name)
