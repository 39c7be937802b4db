"""Real stores that can fail. The tests use a folder, and `make check-redis` runs them on Redis."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import threading

from tests.support.servers import Server, free_port

PASSWORD = "hunter2"


class Folder:
    def __init__(self, folder):
        self._path = folder / "store"
        self.setting = str(self._path)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def put(self, name, data):
        self._path.mkdir(parents=True, exist_ok=True)
        (self._path / f"{name}.json").write_bytes(data)

    def get(self, name):
        return (self._path / f"{name}.json").read_bytes()

    def empty(self):
        for file in self._path.glob("*.json"):
            file.unlink()

    @contextlib.contextmanager
    def away(self):
        moved = self._path.rename(self._path.with_name("unmounted"))
        try:
            yield
        finally:
            moved.rename(self._path)


class Redis(Server):
    def __init__(self, folder):
        self._program = shutil.which("redis-server") or shutil.which("valkey-server")
        assert self._program, "this check needs redis-server or valkey-server on PATH"
        self.port = free_port()
        self.setting = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        options = ["--bind", "127.0.0.1", "--save", "", "--repl-diskless-sync-delay", "0"]
        options += ["--requirepass", PASSWORD, "--masterauth", PASSWORD]
        super().__init__(folder, [self._program, "--port", self.port, "--dir", folder, *options])

    def start(self):
        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        self.launch().wait_until(listens)
        return self

    def ask(self, *words, last=None):
        command = [self._program.replace("-server", "-cli"), "-p", str(self.port), "-a", PASSWORD]
        command += ["-x"] * (last is not None) + [str(word) for word in words]
        done = subprocess.run(command, input=last or b"", capture_output=True, check=True)
        return done.stdout.removesuffix(b"\n")

    def put(self, name, data):
        self.ask("SET", f"triton-gateway:store:{name}", last=data)

    def get(self, name):
        return self.ask("GET", f"triton-gateway:store:{name}")

    def empty(self):
        self.ask("FLUSHALL")

    @contextlib.contextmanager
    def away(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


def new_store(folder):
    return {"folder": Folder, "redis": Redis}[os.environ.get("STORE", "folder")](folder)


class Service:
    """Leads to the primary. As in Kubernetes, old connections stay where they are."""

    def __init__(self, primary):
        self.primary = primary
        self._listener = socket.create_server(("127.0.0.1", free_port()))
        self.setting = f"redis://:{PASSWORD}@127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.socket()
                ends[1].connect(("127.0.0.1", self.primary.port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=_copy, args=pair, daemon=True).start()


def _copy(source, target):
    with source, contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)
