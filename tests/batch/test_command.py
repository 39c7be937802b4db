"""The command, against a real Triton."""

import json
import os
import pty
import signal
import subprocess

import pytest

from tests.batch.rig import BATCHING, ROWS, Run, ran, write_ids
from tests.loading.rig import CONTROL, together
from tests.support import repository
from tests.support.repository import ModelSource, both
from tests.support.servers import COMMAND, Gateway, Triton, free_port, wait_for

pytestmark = pytest.mark.slow

IDS = list(range(1, 1501))
SETTINGS = {
    "models": {
        "shared": {"merge": True},
        "mirror": {"split": True},
        "once": {"retry": False, "split": True},
        "billed": {"merge": True},
        "bill": {"retry": False},
    },
    "aliases": {
        "to_shared": {"model": "shared"},
        "bill": {"model": "billed"},
        "mixed": [{"model": "shared", "weight": 9}, {"model": "alone", "weight": 1}],
        "partly_once": [{"model": "shared", "weight": 9}, {"model": "once", "weight": 1}],
    },
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    kinds = [("N", "UINT64", [1]), ("T", "BYTES", [1]), ("V", "FP64", [-1])]
    models = dict.fromkeys(("shared", "alone", "once", "billed"), ROWS) | {
        "mirror": ModelSource("echo", BATCHING + "".join(both(*each) for each in kinds)),
        "file": ModelSource("echo", both("FILE", "UINT8", [-1])),
        "counter": repository.counter(with_input=True),
    }
    with Triton(tmp_path_factory.mktemp("triton"), models) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), triton, **SETTINGS) as server:
        yield server


@pytest.fixture
def once(triton):
    control = triton.control("once")
    (control.folder / "journal").unlink(missing_ok=True)
    yield control
    control.clear("hang")


def test_each_line_gets_exactly_what_infer_gives_it(gateway, tmp_path):
    rows = [
        {"N": 2**64 - 1, "T": 'a,"b"\n\u2028é', "V": [0.1 + 0.2, 5e-324]},
        {"N": 2**53 + 1, "T": {"a": 1}, "V": ["NaN", -0.0]},
        {"N": 1, "T": "", "V": 1e300},
        {"N": [2], "T": ["x"], "V": [[1, 2]]},
        {"N": [[3]], "T": [["y"]], "V": [[3]]},
        {"N": [4, 5], "T": ["a", "b"], "V": [[1], [2]]},
        {"N": 6, "T": "z", "V": []},
        {"N": -1, "T": "z", "V": [1, 2]},
        {"N": 7, "T": ["z"], "V": [1, 2]},
    ] * 3
    lines = [json.dumps({"id": 10**30, **row}) for row in rows]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    run = Run(tmp_path, gateway.url, "mirror", "--keep", "id", source="in.jsonl").ended(1)
    for number, (row, line) in enumerate(zip(rows, run.lines(), strict=True), 1):
        alone = gateway.infer("mirror", row).json()
        wanted = {key: alone[key] for key in ("outputs", "error", "code") if key in alone}
        assert repr(line) == repr({"row": number, "id": 10**30, **wanted})
    assert "27 rows: 21 answered, 6 failed" in run.log()


@pytest.mark.parametrize(
    ("model", "shares"),
    [("shared", True), ("to_shared", True), ("alone", False), ("mixed", False), ("once", False)],
)
def test_rows_share_only_where_the_gateway_shows_it(gateway, tmp_path, model, shares):
    write_ids(tmp_path, IDS[:64])
    before = gateway.metric("requests_total")
    assert Run(tmp_path, gateway.url, model).ended(0).ids() == IDS[:64]
    wait_for(lambda: gateway.metric("requests_total") == before + (2 if shares else 64))


def test_the_gateway_shows_retry_for_every_target_of_an_alias(gateway):
    shown = {each["name"]: each["retry"] for each in gateway.http.get("/models").json()["models"]}
    assert {name for name, retry in shown.items() if not retry} == {
        "once",
        "partly_once",
        "bill",
        "billed",
    }


def test_retry_false_on_an_alias_runs_no_request_twice(gateway, triton):
    assert "an alias of billed" in gateway.http.get("/models/bill").json()["why_not_merged"]
    ids = [*IDS[:40], -1, -2]
    together(lambda each: gateway.infer("bill", {"ID": each}), reversed(ids))
    assert sorted(ran(triton, "billed")) == sorted(ids)


@pytest.mark.parametrize("model", ["shared", "alone"])
def test_a_bad_row_harms_no_other(gateway, tmp_path, model):
    bad = {5: (-1, "invalid_request"), 40: (-2, "model_error"), 70: (2**40, "invalid_request")}
    write_ids(tmp_path, [bad.get(each, (each,))[0] for each in IDS[:100]])
    run = Run(tmp_path, gateway.url, model).ended(1)
    assert run.ids() == [bad.get(each, (each,))[-1] for each in IDS[:100]]
    assert "Nothing was left" in Run(tmp_path, gateway.url, model).ended(1).log()


def test_a_folder_and_a_stream(gateway, tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/b").write_bytes(b"{\xff")
    (tmp_path / "files/a").write_bytes(b"\0")
    run = Run(tmp_path, gateway.url, "file", source="files").ended(0)
    assert run.lines() == [
        {"row": 1, "file": "a", "outputs": {"FILE": [0]}},
        {"row": 2, "file": "b", "outputs": {"FILE": [123, 255]}},
    ]
    run.out.unlink()
    (tmp_path / "in.csv").write_text("count\n2\n")
    (line,) = Run(tmp_path, gateway.url, "counter").ended(0).lines()
    assert [each["outputs"]["N"] for each in line["responses"]] == [[0], [1]]


def test_killed_again_and_again_it_leaves_each_row_once(gateway, tmp_path):
    write_ids(tmp_path, ids := list(range(1, 8001)))
    for rows, how in (1, signal.SIGKILL), (1500, signal.SIGINT), (3000, signal.SIGKILL):
        (run := Run(tmp_path, gateway.url, "shared")).wait_for_rows(rows)
        run.stop(how)
        run.ended(130 if how == signal.SIGINT else -how)
    assert "begun with the model" in Run(tmp_path, gateway.url, "alone").ended(1).log()
    write_ids(tmp_path, ids[::-1])
    assert "input has changed" in Run(tmp_path, gateway.url, "shared").ended(1).log()
    write_ids(tmp_path, ids)
    assert Run(tmp_path, gateway.url, "shared").ended(0).ids() == ids


def assert_none_ran_twice(run, triton):
    seen, ids = ran(triton, "once"), run.ids()
    assert len(seen) == len(set(seen))
    assert all(got in (wanted, "may_have_run") for got, wanted in zip(ids, IDS, strict=True))
    assert ids[-1] == IDS[-1] and "may_have_run" in ids


def hold(run, control):
    """Stops the model with a request of the run inside it."""
    run.wait_for_rows(20)
    control.set("hang")
    wait_for(lambda: len(control.lines()) > run.out.read_bytes().count(b"\n"))


def test_with_retry_false_a_kill_runs_no_row_twice(gateway, triton, once, tmp_path):
    write_ids(tmp_path, IDS)
    hold(run := Run(tmp_path, gateway.url, "once"), once)
    assert "another run is writing" in Run(tmp_path, gateway.url, "once").ended(1).log()
    run.stop(signal.SIGKILL)
    once.clear("hang")
    assert_none_ran_twice(Run(tmp_path, gateway.url, "once").ended(1), triton)


def test_it_waits_out_a_restart_of_the_gateway(triton, once, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        write_ids(tmp_path / name, IDS)
    with Gateway(tmp_path / "gateway", triton, **SETTINGS) as gateway:
        again = Run(tmp_path / "a", gateway.url, "alone")
        try:
            hold(again, triton.control("alone"))
            hold(never_again := Run(tmp_path / "b", gateway.url, "once"), once)
            for process in gateway.family():
                process.kill()
            gateway.process.wait()
            wait_for(lambda: "waiting: " in again.log())
        finally:
            triton.control("alone").clear("hang")
        once.clear("hang")
        gateway.start()
        assert again.ended(0).ids() == IDS
        assert_none_ran_twice(never_again.ended(1), triton)


def test_a_row_that_kills_the_model_is_the_only_one_to_fail(tmp_path):
    config = repository.tensor("input", "X", "FP32", [1]) + repository.tensor(
        "output", "Y", "FP32", [1]
    )
    config += repository.parameters(below=1000, beyond="crash")
    models = repository.write_repository(tmp_path, {"frail": ModelSource("checked", config)})
    values = [*range(1, 30), 5000, *range(31, 60)]
    (tmp_path / "in.csv").write_text("X\n" + "\n".join(map(str, values)))
    with Gateway(tmp_path / "g", arguments=["serve", "--model-repository", models]) as gateway:
        lines = Run(tmp_path, gateway.url, "frail").ended(1).lines()
    assert [line["row"] for line in lines if "error" in line] == [30] and len(lines) == 59


def test_it_needs_the_right_key_and_waits_out_a_rate_limit(triton, tmp_path):
    (tmp_path / "keys").write_text("right\n")
    write_ids(tmp_path, IDS[:60])
    tenants = {"team": {"keys_file": "keys", "requests_per_second": 20}}
    with Gateway(tmp_path, triton, tenants=tenants) as gateway:
        run = Run(tmp_path, gateway.url, "once", env={"TRITON_GATEWAY_KEY": "wrong"}).ended(1)
        assert "TRITON_GATEWAY_KEY" in run.log() and not run.out.exists()
        run = Run(tmp_path, gateway.url, "once", env={"TRITON_GATEWAY_KEY": "right"}).ended(0)
        assert run.ids() == IDS[:60]
        wait_for(lambda: gateway.metric("requests_total", code="rate_limited"))


def test_a_full_disk_stops_it_and_it_goes_on_later(gateway, tmp_path):
    write_ids(tmp_path, IDS)
    run = Run(tmp_path, gateway.url, "shared", prefix=["prlimit", "--fsize=10001"]).ended(1)
    assert "cannot write" in run.log() and run.out.stat().st_size == 10001
    assert Run(tmp_path, gateway.url, "shared").ended(0).ids() == IDS


def test_an_input_that_changes_during_the_run_stops_it(gateway, once, tmp_path):
    write_ids(tmp_path, IDS)
    hold(run := Run(tmp_path, gateway.url, "once"), once)
    write_ids(tmp_path, IDS[1:])
    once.clear("hang")
    assert "changed during the run" in run.ended(1).log()


def test_a_mistake_at_the_start_is_named_and_leaves_no_output(gateway, triton, tmp_path):
    write_ids(tmp_path, [1])
    (tmp_path / "in.jsonl").write_text('{"id": 1, "ID": 1}')
    runs = {
        "start the gateway": Run(tmp_path, f"127.0.0.1:{free_port()}", "shared"),
        "give its HTTP address": Run(tmp_path, triton.address, "shared"),
        '"shared"': Run(tmp_path, gateway.url, "sharde"),
        '--keep "id"': Run(tmp_path, gateway.url, "shared", source="in.jsonl"),
        "No such file": Run(tmp_path, gateway.url, "shared", source="none.csv"),
    }
    for cause, run in runs.items():
        assert cause in run.ended(1).log() and not run.out.exists()


def test_a_terminal_shows_progress(gateway, tmp_path):
    write_ids(tmp_path, IDS[:100])
    ours, theirs = pty.openpty()
    words = ["batch", "in.csv", "--model", "alone", "--out", "out", "--url", gateway.url]
    subprocess.run([*COMMAND, *words], cwd=tmp_path, stderr=theirs, check=True, timeout=90)
    shown = os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert b"0 of 100 rows (0%), 0 failed" in shown


def test_a_model_keeps_its_version_and_an_alias_is_followed(tmp_path):
    write_ids(tmp_path, IDS)
    triton = Triton(tmp_path / "triton", {"m": ROWS}, *CONTROL, "--load-model=m")
    control, config = triton.control("m"), triton.repository / "m/config.pbtxt"

    def serve(*versions):
        policy = f"version_policy {{ specific {{ versions: {list(versions)} }} }}"
        repository.write_model(triton.repository, "m", ROWS, 2)
        config.write_text(f"{config.read_text()}\n{policy}")
        triton.request("POST", "/v2/repository/models/m/load").raise_for_status()
        wanted = list(map(str, versions))
        wait_for(lambda: gateway.http.get("/models/m").json().get("versions") == wanted)

    def requests_to_the_second():
        shown = gateway.http.get("/status").json()["models"][0]["versions"]
        return sum(each["requests"] for each in shown if each["version"] == "2")

    (aliased := tmp_path / "aliased").mkdir()
    write_ids(aliased, IDS)
    with triton, Gateway(tmp_path / "gateway", triton, aliases={"to_m": "m"}) as gateway:
        for folder, name in (tmp_path, "m"), (aliased, "to_m"):
            (run := Run(folder, gateway.url, name)).wait_for_rows(20)
            control.set("hang")
            run.stop(signal.SIGKILL)
            control.clear("hang")
        serve(2)
        assert "begun with version 1" in Run(tmp_path, gateway.url, "m").ended(1).log()
        serve(1, 2)
        repository.write_model(triton.repository, "other", ROWS)
        triton.request("POST", "/v2/repository/models/other/load").raise_for_status()
        with Gateway(tmp_path / "renamed", triton, aliases={"m": "other"}) as renamed:
            assert "now leads to another model" in Run(tmp_path, renamed.url, "m").ended(1).log()
        assert Run(tmp_path, gateway.url, "m").ended(0).ids() == IDS
        assert requests_to_the_second() == 0
        assert Run(aliased, gateway.url, "to_m").ended(0).ids() == IDS
        assert requests_to_the_second() > 0
