"""A running gateway follows its config file."""

import contextlib
import itertools
import os
import pty
import signal
import subprocess
import sys
import threading
from collections import Counter

import httpx
import psutil
import pytest
import yaml

from tests.support import repository as models
from tests.support.servers import COMMAND, Gateway, Triton, free_port, is_running, wait_for

pytestmark = pytest.mark.slow

X = {"model": "puppet", "inputs": {"X": [1]}}
_numbers = itertools.count(1000)


class Reloading(Gateway):
    """Its body limit stands for any setting, since a refusal shows its value."""

    def __init__(self, folder, triton, **settings):
        self.config = folder / "gateway.yaml"
        (folder / "keys").write_text("secret\n")
        super().__init__(folder, triton, auth={"api_keys_file": "keys"}, **settings)
        # New connections, so that each worker is likely to be among those that answer.
        self.http.headers.update({"Authorization": "Bearer secret", "Connection": "close"})
        self.first = yaml.safe_load(self.config.read_text())

    def text(self, limit, **changes):
        return yaml.safe_dump(self.first | {"limits": {"max_body_bytes": limit}} | changes)

    def limit_is(self, limit):
        replies = (self.http.post("/infer", content=bytes(9999)) for _ in range(16))
        return all(f" {limit} bytes" in reply.text.replace(",", "") for reply in replies)

    def change(self, **changes):
        before = self.reloads("ok")
        self.config.write_text(self.text(limit := next(_numbers), **changes))
        wait_for(lambda: self.reloads("ok") > before and self.limit_is(limit))
        return limit

    def reloads(self, result):
        return self.metric("config_reloads_total", result=result)

    def refuses(self, write):
        """Returns the one line that the log gains about it."""
        errors, before = self.reloads("error"), len(self.log_lines())
        write()
        wait_for(lambda: self.reloads("error") == errors + 1)
        assert self.metric("config_refused") == 1
        (line,) = [each for each in self.log_lines()[before:] if each["level"] == "error"]
        return line["message"]


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    with Reloading(tmp_path_factory.mktemp("reloading"), triton, workers=2) as server:
        server.wait_until(lambda: server.metric("workers") == 2)
        yield server


@contextlib.contextmanager
def every_request_served(gateway):
    statuses, stop = Counter(), threading.Event()

    def call():
        while not stop.wait(0.01):
            try:
                statuses[gateway.http.post("/infer", json=X).status_code] += 1
            except httpx.TransportError as error:
                statuses[repr(error)] += 1

    (thread := threading.Thread(target=call)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert statuses.keys() == {200}


def in_place(config, text):
    config.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())


def renamed_over(config, text):
    (draft := config.with_name("draft")).write_text(text)
    os.utime(draft, (0, 0))
    draft.replace(config)


def as_a_config_map(config, text):
    folder, data = config.with_name(f"..{next(_numbers)}"), config.with_name("..data")
    folder.mkdir()
    (folder / config.name).write_text(text)
    for link, target in (data, folder.name), (config, f"..data/{config.name}"):
        if link is data or not link.is_symlink():
            config.with_name("link").symlink_to(target)
            config.with_name("link").replace(link)


def test_every_way_to_change_the_file_reaches_every_worker_and_drops_nothing(gateway):
    workers, before = gateway.workers(), gateway.reloads("ok")
    with every_request_served(gateway):
        for write in in_place, renamed_over, as_a_config_map, as_a_config_map:
            write(gateway.config, gateway.text(limit := next(_numbers)))
            wait_for(lambda limit=limit: gateway.limit_is(limit))
    wait_for(lambda: gateway.reloads("ok") == before + 4)
    assert gateway.workers() == workers


def test_a_bad_file_changes_nothing_and_is_logged_once(gateway):
    limit, write = gateway.change(), gateway.config.write_text
    for change, why in (
        (lambda: write("# nothing\n"), "is empty"),
        (lambda: write("limits: [\n"), "not valid YAML"),
        (lambda: write("a: " + "[" * 5000), "nested too deeply"),
        (lambda: write(gateway.text(5, timeout=1)), 'did you mean "timeout_ms"'),
        (lambda: write(gateway.text(5, auth={})), "would let everyone in"),
        (gateway.config.unlink, "No such file"),
    ):
        assert why in gateway.refuses(change)
        assert gateway.limit_is(limit)
    assert httpx.get(f"{gateway.url}/models").status_code == 401
    gateway.change()
    assert gateway.metric("config_refused") == 0


def test_a_new_tenant_is_let_in_once_its_keys_file_has_come(gateway):
    tenants = {"new": {"keys_file": "new.keys"}, "default": {"admin": True}}  # for /metrics
    text = gateway.text(limit := next(_numbers), tenants=tenants)
    assert "new.keys" in gateway.refuses(lambda: gateway.config.write_text(text))
    (gateway.folder / "new.keys").write_text("late\n")
    wait_for(lambda: not gateway.metric("config_refused") and gateway.limit_is(limit))
    assert gateway.http.post("/infer", json=X, headers={"Authorization": "Bearer late"}).is_success
    gateway.change()
    reply = gateway.http.post("/infer", json=X, headers={"Authorization": "Bearer late"})
    assert reply.status_code == 401


def test_a_port_needs_a_restart_and_the_rest_applies_in_a_new_worker_too(gateway):
    limit = gateway.change(port=free_port(), workers=3)
    assert "a change of port and workers needs a restart" in gateway.log()
    gateway.refuses(lambda: gateway.config.write_text(""))
    old = gateway.workers()
    for worker in old:
        worker.kill()
    wait_for(lambda: len(set(gateway.workers()) - set(old)) == 2 and gateway.limit_is(limit))


def test_the_list_of_tritons(gateway, tmp_path):
    wait_for(lambda: gateway.status("ready") == 200)
    with Triton(tmp_path, {"puppet": models.puppet()}) as other, every_request_served(gateway):
        gateway.change(triton=[other.address])
        wait_for(
            lambda: (
                gateway.metric("replica_up")
                == gateway.metric("replica_up", replica=other.address)
                == 1
            )
        )
        gateway.change()
        wait_for(lambda: not gateway.metric("replica_up", replica=other.address))
    gateway.config.write_text(gateway.text(5000, triton=[f"127.0.0.1:{free_port()}"]))
    wait_for(lambda: gateway.status("ready") == 503)
    gateway.change()
    wait_for(lambda: gateway.status("ready") == 200)


def test_sighup_rereads_an_unchanged_file_and_stops_no_process(gateway):
    gateway.change()
    family, before = gateway.family(), gateway.reloads("ok")
    for process in family:
        process.send_signal(signal.SIGHUP)
    wait_for(lambda: gateway.reloads("ok") == before + 1)
    assert all(map(is_running, family))


def test_closing_its_terminal_stops_the_gateway(triton, tmp_path):
    gateway, (ours, theirs) = Gateway(tmp_path, triton), pty.openpty()
    command = ["setsid", "--ctty", *gateway.command]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, env=gateway.env, **streams) as process, gateway.http:
        try:
            os.close(theirs)
            wait_for(lambda: gateway.status("live") == 200)
            process.send_signal(signal.SIGHUP)
            wait_for(lambda: gateway.metric("config_reloads_total", result="ok"))
            os.close(ours)
            assert process.wait(45) == 0
        finally:
            process.kill()


def test_under_gunicorn_also_when_workers_are_replaced_while_the_file_is_bad(triton, tmp_path):
    gateway = Reloading(tmp_path, triton)
    gateway.command = [sys.executable, "-m", "gunicorn", "-w2", "-kuvicorn_worker.UvicornWorker"]
    gateway.command += [f"-b127.0.0.1:{gateway.port}", "--no-control-socket"]
    gateway.command += ["gateway.app:create_app()"]
    with gateway:
        wait_for(lambda: gateway.metric("workers") == 2)
        limit = gateway.change()
        assert gateway.reloads("ok") == 1
        bad = ["limits: [", gateway.text(5, auth={})]
        for worker, text in zip(psutil.Process(gateway.process.pid).children(), bad, strict=True):
            gateway.refuses(lambda text=text: gateway.config.write_text(text))
            worker.kill()
            wait_for(lambda worker=worker: not worker.is_running())
            wait_for(lambda: gateway.metric("workers") == 2)
            assert gateway.limit_is(limit)
        gateway.change()
        assert (gateway.reloads("ok"), gateway.reloads("error")) == (2, 2)


def test_check_needs_no_triton(tmp_path):
    def check(text):
        (tmp_path / "gateway.yaml").write_text(text)
        command = [*COMMAND, "check", "--config", tmp_path / "gateway.yaml"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert "secret" not in done.stderr
        return done.returncode, done.stdout + done.stderr

    (tmp_path / "keys").write_text("secret # for search\n")
    for text in ("auth: {api_keys_file: keys}", "tenants: {search: {keys_file: keys}}"):
        assert check(text) == (0, f"{tmp_path / 'gateway.yaml'} is valid\n")
    code, said = check("tenants: {search: {keys_file: keys, shares: 3}}")
    assert code == 1 and 'did you mean "share"' in said
