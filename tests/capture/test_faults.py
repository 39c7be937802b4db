"""Kills, a full disk, reloads, `doctor`, and two gateways in one folder."""

import contextlib
import shutil
import time
from pathlib import Path

import pytest
import yaml

from tests.capture.rig import ids, record_of, row, run, size_of, write
from tests.support.servers import Gateway, wait_for
from tests.support.surroundings import own_tmpdir

pytestmark = pytest.mark.slow

ALL = {"puppet": {"capture": 1}}


def send(gateway, values=1):
    reply = gateway.infer("puppet", {"X": [0] * values}, {"Connection": "close"})
    return reply.raise_for_status().headers["x-request-id"]


def test_two_gateways_a_kill_a_stop_and_switching_off(triton, tmp_path):
    folder, limit = tmp_path / "shared", 2**20
    settings = {"capture": {"dir": str(folder), "max_bytes": limit}, "models": ALL}
    with Gateway(tmp_path / "a", triton, workers=2, **settings) as first:
        with Gateway(tmp_path / "b", triton, **settings) as second:
            sent = [send(gateway, 4000) for gateway in [first, second] * 50]
            wait_for(lambda: sum(g.metric("captured_total") for g in (first, second)) == 100)
            wait_for(lambda: size_of(folder) <= limit)
            assert sent[0] not in ids(folder) and set(sent[-4:]) <= set(ids(folder))

            record_of(folder, before_kill := send(second))
            (worker,) = second.workers()
            send(second)
            worker.kill()
            last = wait_for(lambda: send(second))
        assert {before_kill, last} <= set(ids(folder))  # a stop loses nothing

        config = first.folder / "gateway.yaml"
        off = yaml.safe_load(config.read_text()) | {"models": {}}
        off["capture"]["keep_ms"] = 1000
        config.write_text(yaml.safe_dump(off))
        wait_for(lambda: not list(folder.iterdir()))


def test_a_full_disk_drops_and_counts_and_heals(triton, tmp_path):
    options = own_tmpdir(tmp_path) or pytest.skip("this machine allows no tmpfs under `unshare`")
    capture = {"dir": str(tmp_path / "tmp/capture")}
    with Gateway(tmp_path, triton, capture=capture, models=ALL, **options) as gateway:
        folder = Path(f"/proc/{gateway.process.pid}/root{capture['dir']}")
        sent = [send(gateway)]
        wait_for(lambda: gateway.metric("captured_total", result="kept"))
        with contextlib.suppress(OSError), open(folder / "filler", "wb", 0) as file:
            for _ in range(65):
                file.write(bytes(2**20))
        for count in range(1, 4):
            send(gateway, 5000)
            wait_for(lambda n=count: gateway.metric("captured_total", result="dropped_disk") == n)
        assert gateway.status("ready") == 200
        assert "so records are lost" in gateway.log() and "Traceback" not in gateway.log()
        (folder / "filler").unlink()
        assert len(list(folder.iterdir())) == 1
        sent.append(send(gateway))
        wait_for(lambda: gateway.metric("captured_total", result="kept") == 2)
        # SQLite follows the link in /proc, and so would look outside the namespace.
        assert ids(shutil.copytree(folder, tmp_path / "copy")) == sent


def test_doctor_removes_nothing(triton, tmp_path):
    """It may be trying out settings that no gateway has."""
    write(tmp_path / "capture", [row("old", time=time.time() - 3600)])
    settings = {"triton": [triton.address], "capture": {"dir": "capture", "keep_ms": 1000}}
    (config := tmp_path / "gateway.yaml").write_text(yaml.safe_dump(settings))
    assert "puppet" in run("doctor", "--config", config).stdout
    assert ids(tmp_path / "capture") == ["old"]
