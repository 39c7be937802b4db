"""The gateway's own Triton is brought back when it must be, and leaves nothing behind."""

import re
import signal
from pathlib import Path

import httpx
import psutil
import pytest

from tests.health import faults
from tests.health.faults import PHOTO, X, callers, messages, supervised
from tests.support import repository as models
from tests.support.repository import Control
from tests.support.servers import Gateway, is_running, wait_for

pytestmark = pytest.mark.slow

RESERVED = "triton_python_backend_shm_region_"  # Triton lets no client register such a file


class Run:
    """The processes and /dev/shm files of the Triton that a gateway runs now."""

    def __init__(self, gateway):
        pids = [line["triton_pid"] for line in gateway.log_lines() if "triton_pid" in line]
        self.server = psutil.Process(pids[-1])
        self.processes = [self.server, *self.server.children(recursive=True)]
        self.prefix = re.search(r"prefix-name=(\S+)_", " ".join(self.server.cmdline()))[1]
        self.owner = Path("/dev/shm", self.prefix.removeprefix(RESERVED))
        assert len(self.processes) > 1 and len(self.files()) > 1

    def files(self):
        return list(Path("/dev/shm").glob(f"*{self.owner.name}*"))

    def wait_until_gone(self):
        wait_for(lambda: not any(map(is_running, self.processes)) and not self.files())


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    sources = {"m": models.puppet(), **faults.PHOTO_MODELS}
    folder, flag = tmp_path_factory.mktemp("gateway"), "--model-control-mode=none"
    with supervised(folder, sources, flag, health=faults.QUICK) as server:
        yield server


@pytest.fixture
def gateway(shared_gateway):
    wait_for(lambda: shared_gateway.status("ready") == 200)
    return shared_gateway


def wait_until_replaced(gateway, run, model, inputs):
    run.wait_until_gone()
    wait_for(lambda: gateway.infer(model, inputs).status_code == 200, every=0.2)


def test_the_backends_regions_have_tritons_reserved_prefix_and_the_gateways_do_not(gateway):
    def mapped(processes):
        paths = [Path(each.path) for process in processes for each in process.memory_maps()]
        return {path.name for path in paths if path.parent == Path("/dev/shm")}

    assert gateway.infer("m", {"X": [1] * 500_000}).status_code == 200
    ours, backends = mapped(gateway.workers()), mapped(Run(gateway).processes[1:])
    assert {name.startswith(RESERVED) for name in backends} == {True}
    assert {name.startswith(RESERVED) for name in ours} == {False}


@pytest.mark.parametrize("settings", [{}, {"loading": {"on_demand": True}}])
def test_nothing_can_be_loaded_through_tritons_http_port(tmp_path, settings):
    with supervised(tmp_path, {"m": models.puppet()}, **settings) as gateway:
        assert gateway.infer("m", X).status_code == 200
        [port] = [line["http_port"] for line in gateway.log_lines() if "http_port" in line]
        reply = httpx.post(f"http://127.0.0.1:{port}/v2/repository/models/m/load")
        assert reply.status_code == 403


def test_an_inference_that_outlasts_every_threshold_completes(gateway):
    run = Run(gateway)
    assert gateway.infer("m", X, parameters={"sleep_ms": 5000}).status_code == 200
    assert "hung" in faults.logged_states(gateway, "m")
    wait_for(lambda: gateway.status("ready") == 200)
    assert all(map(is_running, run.processes))


def test_triton_is_restarted_when_it_exits(gateway):
    run = Run(gateway)
    run.server.kill()
    wait_until_replaced(gateway, run, "m", X)
    assert messages(gateway, "Triton was killed by SIGKILL, most likely because memory ran out")
    events = gateway.http.get("/status").json()["events"]
    assert any(e["kind"] == "restart" and "Triton was killed" in e["message"] for e in events)


def test_triton_is_restarted_when_a_flood_deadlocks_a_model(gateway):
    run, control = Run(gateway), Control(gateway.repository, "decode")
    control.set("fragile")
    with callers(12, lambda: gateway.infer("photo", PHOTO, timeout_ms=2000), pause=0.1):
        wait_for((control.folder / "deadlocked").exists)
    control.clear("fragile")
    wait_until_replaced(gateway, run, "photo", PHOTO)
    assert messages(gateway, 'restarting Triton: model "photo" is hung')


def test_triton_is_restarted_when_a_model_loses_its_process(gateway):
    run = Run(gateway)
    assert gateway.infer("m", X, parameters={"die": True}).status_code == 502
    wait_until_replaced(gateway, run, "m", X)
    assert messages(gateway, 'restarting Triton: model "m" is failed')


@pytest.fixture
def loading(tmp_path):
    """A gateway whose Triton is in the middle of a load, and the control of that model."""
    gateway = supervised(tmp_path, {"slow": faults.RELUCTANT})
    control = Control(gateway.repository, "slow")
    control.set("wait")
    gateway.launch()
    try:
        gateway.wait_until((control.folder / "loading").exists)
        yield gateway, control
    finally:
        gateway.__exit__()


def test_a_slow_load_shows_progress_and_triton_dies_with_a_killed_gateway(loading):
    gateway, control = loading
    gateway.wait_until(lambda: messages(gateway, "still loading slow"))
    gateway.wait_until(lambda: gateway.status("live") == 200)
    assert (gateway.status("ready"), gateway.status("triton")) == (503, 200)
    control.clear("wait")
    gateway.wait_until(lambda: gateway.status("ready") == 200)

    run, family = Run(gateway), gateway.family()
    gateway.stop(signal.SIGKILL)
    run.wait_until_gone()
    wait_for(lambda: not any(map(is_running, family)))


def test_a_crash_at_the_start_is_named_with_the_end_of_the_log(loading):
    gateway, _ = loading
    run = Run(gateway)
    run.server.send_signal(signal.SIGSEGV)
    assert gateway.process.wait(60) == 1
    report = gateway.log().partition("triton-gateway: ")[2]
    assert report.startswith("Triton was killed by SIGSEGV")
    assert "loading: slow" in report.partition("The end of its log:")[2]
    run.wait_until_gone()


def test_a_model_that_fails_to_load_is_named_with_the_reason(loading):
    gateway, control = loading
    control.set("broken")
    control.clear("wait")
    assert gateway.process.wait(60) == 1
    report = gateway.log().partition("triton-gateway: ")[2]
    assert report.startswith("Triton exited with code 1")
    assert re.search(r'model "slow" failed to load: .*the weights are missing', report)
    assert "unloading models" not in report


@pytest.mark.parametrize(
    ("misplaced", "cause"), [("1/model.py", "model file not found"), ("1", "at least one version")]
)
def test_a_misplaced_model_file_ends_the_start_and_is_named(tmp_path, misplaced, cause):
    gateway = supervised(tmp_path, {"m": models.puppet()})
    (gateway.repository / "m" / misplaced).rename(tmp_path / "elsewhere")
    try:
        assert gateway.launch().process.wait(60) == 1
    finally:
        gateway.__exit__()
    summary = gateway.log().partition("triton-gateway: ")[2].splitlines()[1]
    assert summary.startswith('model "m" failed to load') and cause in summary


@pytest.mark.parametrize("flag", ["--no-such-flag", "--log-verbose=loud"])
def test_a_bad_flag_is_named_and_not_buried_in_tritons_usage(tmp_path, flag):
    gateway = supervised(tmp_path, {"m": models.puppet()}, flag)
    try:
        assert gateway.launch().process.wait(60) == 1
    finally:
        gateway.__exit__()
    log, _, tail = gateway.log().partition("The end of its log:")
    assert flag.partition("=")[0] in tail and "--trace" not in tail and "--trace" in log


def test_load_model_with_no_model_control_is_refused_in_a_line(tmp_path):
    arguments = "--model-repository", tmp_path, "--", "--load-model=m", "--model-control-mode=none"
    gateway = Gateway(tmp_path, arguments=("serve", *arguments))
    try:
        assert gateway.launch().process.wait(60) == 1
    finally:
        gateway.__exit__()
    (line,) = gateway.log().splitlines()
    assert "--load-model needs --model-control-mode=explicit" in line


def test_a_byte_order_mark_in_a_config_is_named(tmp_path):
    encodings = {"a": "utf-8-sig", "b": "utf-8", "c": "utf-16"}
    gateway = supervised(tmp_path, dict.fromkeys(encodings, models.puppet()))
    for name, encoding in encodings.items():
        config = gateway.repository / name / "config.pbtxt"
        config.write_text(config.read_text() + "\nno_such_field: 1", encoding)
    try:
        assert gateway.launch().process.wait(60) == 1
    finally:
        gateway.__exit__()
    failures = re.findall(r'(?m)^model "(.)" failed to load: (.*)', gateway.log())
    named = {name: "byte-order mark" in why for name, why in failures}
    assert named == {"a": True, "b": False, "c": True}
