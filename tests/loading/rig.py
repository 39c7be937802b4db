"""Two Tritons with model control, and a gateway with two workers and an admin."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import yaml

from tests.support import repository as models
from tests.support.servers import FEW_THREADS, Gateway, Triton, free_port, wait_for

X = {"X": [1.0]}
XY = models.tensor("input", "X", "FP32", [-1]) + models.tensor("output", "Y", "FP32", [-1])
ALL_VERSIONS = " version_policy { all {} }"
# Completing a Python model's config takes a second, which is most of its load.
CONTROL = ("--model-control-mode=explicit", "--disable-auto-complete-config", FEW_THREADS)


def bearer(tenant):
    return {"Authorization": f"Bearer {tenant}-key"}


def pipeline(*steps):
    """An ensemble that passes X through puppets."""
    names = ["X", *(f"after_{step}" for step in steps[:-1]), "Y"]
    maps = [(step, {"X": names[n]}, {"Y": names[n + 1]}) for n, step in enumerate(steps)]
    return models.ensemble(XY, *maps)


def together(call, arguments):
    arguments = list(arguments)
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(call, arguments))


@contextlib.contextmanager
def replicas(folder, sources, *arguments, second_versions=()):
    pair = [Triton(folder / name, sources, *CONTROL, *arguments) for name in "ab"]
    for triton in pair:
        for name in second_versions:
            models.write_model(triton.repository, name, sources[name], 2)
    try:
        yield together(Triton.start, pair)
    finally:
        for triton in pair:
            triton.stop()


def held(triton, *states):
    index = triton.request("POST", "/v2/repository/index").json()
    return {entry["name"] for entry in index if entry.get("state") in (states or ["READY"])}


class Site(Gateway):
    """Each request makes a new connection, so that they spread over the workers."""

    def __init__(self, folder, *tritons, tenants=None, **settings):
        folder.mkdir(exist_ok=True)
        tenants = {"ops": {"admin": True}, "user": {}, **(tenants or {})}
        for name, tenant in tenants.items():
            (folder / f"{name}.keys").write_text(f"{name}-key\n")
            tenant["keys_file"] = f"{name}.keys"
        settings = {"workers": 2, "grpc_port": free_port(), **settings}
        super().__init__(folder, *tritons, tenants=tenants, **settings)
        self.grpc_address = f"127.0.0.1:{settings['grpc_port']}"
        self.http.close()
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.Client(
            base_url=self.url, timeout=90, limits=limits, headers=bearer("user"), verify=False
        )
        self._first = yaml.safe_load((folder / "gateway.yaml").read_text())
        self._changes = 0

    def change(self, **changes):
        """Its settings become the first ones plus `changes`, in every worker."""
        self._changes += 1
        mark = f"https://change-{self._changes}.test"
        settings = self._first | changes | {"cors": {"origins": [mark]}}
        (self.folder / "next.yaml").write_text(yaml.safe_dump(settings))
        (self.folder / "next.yaml").replace(self.folder / "gateway.yaml")

        def has_it():
            headers = self.http.get("/health/live", headers={"Origin": mark}).headers
            return "access-control-allow-origin" in headers

        wait_for(lambda: all(has_it() for _ in range(20)))

    def control(self, action, name, tenant="ops", **options):
        path = f"/v2/repository/models/{name}/{action}"
        return self.http.post(path, headers=bearer(tenant), **options)

    def ran(self, name, key=None, **fields):
        """The model and version that answer."""
        reply = self.infer(name, X, key and {"X-Routing-Key": key}, **fields)
        assert reply.status_code == 200, reply.text
        return "{model}/{version}".format(**reply.json())

    def events(self, event, **wanted):
        wanted["event"] = event
        return [line for line in self.log_lines() if wanted.items() <= line.items()]
