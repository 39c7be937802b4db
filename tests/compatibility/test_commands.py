"""`triton DIR --host HOST -- ...` is not here: it starts the Triton that these tests use."""

import shutil
import ssl
from importlib.metadata import entry_points

import httpx
import pytest
import trustme

from tests.compatibility.record import FOLDER, assert_holds, read
from tests.support.servers import COMMAND, Gateway, Server, free_port

pytestmark = pytest.mark.slow

EXIT_CODES = read("commands")


@pytest.fixture(scope="module")
def runs(triton, tmp_path_factory):
    """All started at once, as most of their time goes to imports."""
    folder = tmp_path_factory.mktemp("commands")
    (config := folder / "gateway.yaml").write_text("channels: 1")
    values = {"config": config, "triton": triton.address, "repository": triton.repository}
    started = {}
    for index, line in enumerate(EXIT_CODES):
        words = [word.format(port=free_port(), **values) for word in line.split()]
        run = Server(folder / str(index), [*COMMAND, *words], {"HF_HUB_OFFLINE": "1"})
        started[line] = run.launch()
    yield started
    for run in started.values():
        run.stop()


@pytest.mark.parametrize("line", EXIT_CODES)
def test_exit_code(runs, line):
    run = runs[line]
    assert run.process.wait(90) == EXIT_CODES[line], run.log()
    if EXIT_CODES[line] == 1:  # and for the intended reason, as a crash gives 1 too
        assert ("missing.yaml" if "missing.yaml" in line else "no-such-option") in run.log()


def test_the_command_is_installed():
    assert entry_points(group="console_scripts", name="triton-gateway")


def test_serve_starts_on_the_released_files_and_flags_beat_them(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "released")
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    leaf.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    leaf.private_key_pem.write_to_path(folder / "key.pem")
    for name in ("cat.jpg", "mask.npy"):
        (folder / name).write_text("never sent, as no Triton answers")

    port, metrics_port = free_port(), free_port()
    replicas = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    flags = ["--config", folder / "gateway.yaml", "--host", "127.0.0.1", "--port", port]
    flags += ["--workers", 2, "--triton", replicas[0], "--triton", replicas[1]]
    env = {"GATEWAY_METRICS__PORT": str(metrics_port), "GATEWAY_WORKERS": "1"}
    wanted = {
        "gateway_workers 2.0",
        *(f'gateway_replica_up{{replica="{r}"}} 0.0' for r in replicas),
    }

    def scrape():
        return httpx.get(f"http://127.0.0.1:{metrics_port}/metrics").text.splitlines()

    server = Server(tmp_path, [*COMMAND, "serve", *flags], env).launch()
    try:
        server.wait_until(lambda: wanted <= set(scrape()))
        trust = ssl.create_default_context(cafile=folder / "ca.pem")
        with httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=trust, timeout=60) as client:
            assert client.get("/docs").status_code == 401
            assert client.get("/docs", headers={"Authorization": "Bearer first-key"}).is_success
    finally:
        code = server.stop()
    assert code == 0


def test_serve_starts_a_triton_and_logs_its_lines(tmp_path):
    (empty := tmp_path / "models").mkdir()
    arguments = ["serve", "--model-repository", empty, "--", "--id=own-name"]
    gateway = Gateway(tmp_path, arguments=arguments, log={"level": "debug"}).launch()
    try:
        gateway.wait_until(lambda: gateway.http.get("/v2").is_success)
        assert gateway.http.get("/v2").json()["name"] == "own-name"
    finally:
        gateway.__exit__()
    assert_holds(gateway.log_lines(), [{"source": "triton"}])
