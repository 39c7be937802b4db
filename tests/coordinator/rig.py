import sys

from tests.loading.rig import Site, X, bearer
from tests.support.servers import wait_for


class Whole(Site):
    """Two workers, under `serve` or gunicorn."""

    def __init__(self, folder, *tritons, server="serve", **settings):
        super().__init__(folder, *tritons, tenants={"leaver": {}}, **settings)
        if server.startswith("gunicorn"):
            self.command = [sys.executable, "-m", "gunicorn", "-k", "uvicorn_worker.UvicornWorker"]
            self.command += ["-w2", "-b", f"127.0.0.1:{self.port}", "--no-control-socket"]
            self.command += [*server.split()[1:], "gateway.app:create_app()"]

    def start(self, ready=True):
        super().start(ready)
        self.wait_until(lambda: self.metric("workers") == 2)
        return self

    def workers(self):
        master, *_ = self.family()
        return [each for each in master.children() if "gateway.coordinator" not in each.cmdline()]

    def statuses(self, tenant="user", model="puppet"):
        """From enough new connections to meet both workers."""
        return {self.infer(model, X, bearer(tenant)).status_code for _ in range(12)}

    def remove_leaver(self):
        self.change(tenants={n: t for n, t in self._first["tenants"].items() if n != "leaver"})
        assert self.statuses("leaver") == {401}

    def report(self):
        return self.http.get("/status", headers=bearer("ops")).json()

    def wait_for_takeovers(self, count):
        wait_for(lambda: self.log().count("has taken over") == count)
        wait_for(lambda: self.metric("workers") == 2)
