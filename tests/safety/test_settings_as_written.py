"""Numbers, names and keys in the settings mean what their author wrote."""

import json
import subprocess

import pytest
import yaml

from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.repository import ModelSource, both
from tests.support.servers import COMMAND, FEW_THREADS, Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

ROWS = ModelSource("echo", "max_batch_size: 8 dynamic_batching {}\n" + both("X", "FP32", [1]))
SEEN = models.witness(both("F", "FP64", [-1]) + both("I", "INT64", [-1]) + both("T", "BYTES", [-1]))
AT_FIRST = ["my_model", "my-model", "Lone.Model", "late-model", "seen"]
MERGED = {"merge": True}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    sources = dict.fromkeys([*AT_FIRST, "late_model"], ROWS)
    sources |= {"seen": SEEN, "puppet": models.puppet()}
    flags = [f"--load-model={name}" for name in [*AT_FIRST, "puppet"]]
    folder = tmp_path_factory.mktemp("triton")
    with Triton(folder, sources, "--model-control-mode=explicit", FEW_THREADS, *flags) as server:
        yield server


def merging(*spellings):
    return {f"GATEWAY_MODELS__{spelling}__MERGE": "true" for spelling in spellings}


def merged(gateway, names=(*AT_FIRST, "late_model")):
    return {name for name in names if gateway.http.get(f"/models/{name}").json().get("merged")}


def said(gateway, phrase):
    return [line for line in gateway.log_lines() if phrase in line["message"]]


def append(gateway, text):
    """As text, since a YAML library would respell the numbers."""
    with open(gateway.folder / "gateway.yaml", "a") as config:
        config.write(text)
    return gateway


def reload(gateway, **changes):
    config, before = gateway.folder / "gateway.yaml", gateway.metric("config_reloads_total")
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | changes))
    wait_for(lambda: gateway.metric("config_reloads_total", result="ok") > before)


def output_of(gateway):
    gateway.launch()
    try:
        gateway.process.wait(90)
    finally:
        gateway.__exit__()
    return " ".join(gateway.log().split())


def test_a_name_in_the_file_means_that_name(triton, tmp_path):
    settings = {"my_model": MERGED, "lone_model": MERGED}
    with Gateway(tmp_path, triton, models=settings, workers=2) as gateway:
        assert merged(gateway) == {"my_model"}
        reload(gateway, timeout_ms=5000)
        (warning,) = said(gateway, "applies to no model")
        assert "models.lone_model" in warning["message"] and '"Lone.Model"' in warning["message"]
        reload(gateway, models={"Lone.Model": MERGED, "MY-MODEL": MERGED})
        assert merged(gateway) == {"Lone.Model"}


def test_a_typo_that_would_leave_retries_on_is_logged(triton, tmp_path):
    entries = {"Lone.Modle": {"retry": False}, "another": {"retry": False}}
    with Gateway(tmp_path, triton, models=entries) as gateway:
        (warning,) = wait_for(lambda: said(gateway, "applies to no model"))
    assert "models.Lone.Modle" in warning["message"] and '"Lone.Model"' in warning["message"]


def test_a_variable_applies_only_while_it_fits_one_model(triton, tmp_path):
    env = merging("MY_MODEL", "LONE_MODEL", "LATE_MODEL")
    with Gateway(tmp_path, triton, env=env, workers=2) as gateway:
        gateway.http.headers["Connection"] = "close"  # so that both workers answer
        assert merged(gateway) == {"Lone.Model", "late-model"}
        triton.request("POST", "/v2/repository/models/late_model/load").raise_for_status()
        try:
            wait_for(lambda: all(merged(gateway) == {"Lone.Model"} for _ in range(4)))
            reload(gateway, models={"my-model": MERGED})
            assert merged(gateway) == {"Lone.Model", "my-model"}
            reload(gateway, models={"lone-model": {"retry": False}, "Lone.Model": {"retry": True}})
            reload(gateway, timeout_ms=5000)
            assert merged(gateway) == set()
        finally:
            triton.request("POST", "/v2/repository/models/late_model/unload").raise_for_status()
            wait_for(lambda: triton.request("GET", "/v2/health/ready").is_success)
        wait_for(lambda: merged(gateway) == {"late-model"})
        for variable in env:
            assert len(said(gateway, variable)) == 1
        assert '"my-model" and "my_model"' in said(gateway, "MY_MODEL")[0]["message"]


def test_a_model_that_can_be_loaded_on_demand_counts(triton, tmp_path):
    env = merging("LONE_MODEL", "LATE_MODEL")
    with Gateway(tmp_path, triton, env=env, loading={"on_demand": True}) as gateway:
        assert merged(gateway, AT_FIRST) == {"Lone.Model"}
        assert len(said(gateway, '"late-model" and "late_model"')) == 1


def test_a_variable_applies_to_a_triton_that_comes_later(triton, tmp_path):
    env = merging("MY_MODEL", "LONE_MODEL")
    gateway = Gateway(tmp_path, triton, env=env)
    triton.server().suspend()
    try:
        gateway.start(ready=False)
    finally:
        triton.server().resume()
    try:
        wait_for(lambda: gateway.status("ready") == 200)
        assert merged(gateway) == {"Lone.Model"}
    finally:
        gateway.__exit__()


def test_a_probe_is_only_for_the_model_that_it_names(triton, tmp_path):
    wrong = {"probe": {"inputs": {"X": [1]}, "outputs": {"X": [2]}}}
    env = {"GATEWAY_MODELS__LONE_MODEL__PROBE": json.dumps(wrong["probe"])}
    with Gateway(
        tmp_path, triton, env=env, models={"my_model": wrong}, health={"required_models": "any"}
    ) as gateway:

        def health(name):
            return gateway.http.get(f"/models/{name}").json()["health"]

        wait_for(lambda: health("my_model") == health("Lone.Model") == "failed")
        wait_for(lambda: health("my-model") == "healthy")


def test_doctor_and_check_report_names_that_misfit(triton, tmp_path):
    env, entry = merging("MY_MODEL", "LATE_MODEL"), {"retry": True}
    doctor = Gateway(tmp_path, triton, arguments=["doctor"], env=env, models={"lone_model": entry})
    found = output_of(doctor)
    assert '"GATEWAY_MODELS__MY_MODEL__MERGE": it fits "my-model" and "my_model"' in found
    assert "models.lone_model applies to no model" in found and 'you mean "Lone.Model"' in found
    assert "merge late-model passed merged" in found and "absent" not in found

    entries = {"my-model": entry, "my_model": entry}
    found = output_of(Gateway(tmp_path / "check", arguments=["check"], env=env, models=entries))
    assert 'it fits "my-model" and "my_model"' in found and "LATE_MODEL" not in found


def test_sizes_and_times(triton, tmp_path):
    env = {"GATEWAY_MODELS__PUPPET": '{"timeout_ms": 2.5e+02}'}
    with append(Gateway(tmp_path, triton, env=env), "limits: {max_body_bytes: 2e+06}\n") as gateway:
        assert gateway.http.post("/infer", content=bytes(2_000_000)).status_code == 400
        reply = gateway.http.post("/infer", content=bytes(2_000_001))
        assert reply.status_code == 413 and " 2000000 bytes" in reply.text

        config = tmp_path / "gateway.yaml"
        config.write_text(config.read_text().replace("2e+06", "1Ki"))
        wait_for(lambda: " 1024 bytes" in gateway.http.post("/infer", content=bytes(1025)).text)

        triton.control("puppet").set("hang")
        try:
            x = {"X": [1]}
            for reply, ms in [
                (gateway.infer("puppet", x), 250),
                (gateway.infer("puppet", x, headers={"X-Timeout-Ms": "1.2e+02"}), 120),
                (gateway.infer("puppet", x, timeout_ms="1.3e2"), 130),
                (gateway.http.post("/infer?model=puppet&timeout_ms=14e1", json={"inputs": x}), 140),
            ]:
                assert_error(reply, 504, "deadline_exceeded", f"{ms} ms")
        finally:
            triton.control("puppet").clear("hang")
        for text in "30s", "1,000", "1 000", "inf", "1e999999999":
            reply = gateway.infer("puppet", x, headers={"X-Timeout-Ms": text})
            assert_error(reply, 400, "invalid_request", "milliseconds")
        for version in "1.5", "1e3", "1x", 1.5:
            assert gateway.infer("puppet", x, version=version).status_code in (400, 404)


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("limits: {max_body_bytes: 1 000 000}", "such as 2000000"),
        ("timeout_ms: 1:30", "milliseconds"),
        ("models: {a: {probe: {tolerance: .inf}}}", "expected a number"),
    ],
)
def test_check_refuses_what_is_no_number(tmp_path, text, fix):
    (tmp_path / "gateway.yaml").write_text(text)
    command = [*COMMAND, "check", "--config", tmp_path / "gateway.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and fix in done.stderr


def test_a_probes_numbers_reach_the_model(triton, tmp_path):
    seen = {
        "inputs": {"F": [0.001, 10.0], "I": [2**53 + 1, 1000], "T": ["1e3", "007", '{"p":0.01}']},
        "parameters": {"id": "1e3", "rate": 0.001, "steps": 10, "time": "1:30"},
        "sequence": [0, 0],
        "timeout": 0,
        "version": "1",
    }
    probe = f"""
models:
  seen:
    probe:
      inputs: {{F: [1e-3, 010], I: [9007199254740993.0, 1e3], T: [1e3, 007, {{p: 1e-2}}]}}
      parameters: {{id: "1e3", rate: 1e-3, steps: 010, time: 1:30}}
      outputs: {{F: [10e-4, 1e1], SEEN: {json.dumps(json.dumps(seen))}}}
      tolerance: 1e-9
"""
    found = output_of(append(Gateway(tmp_path, triton, arguments=["doctor"]), probe))
    assert "model seen passed" in found, found


def test_a_comment_may_follow_a_key_in_any_keys_file(triton, tmp_path):
    text = (
        "\ufeff@1  # for the search team\r\n\r\n\t@2\t#tab\r\n@3\xa0# no-break space\r\n"
        "@4#whole # and a comment\r\n \xa0# @5\r\n\ufeff# another file\n@6 #"
    )
    for name in "a", "b":
        (tmp_path / name).write_bytes(text.replace("@", name).encode())
    files = {"auth": {"api_keys_file": "a"}, "tenants": {"search": {"keys_file": "b"}}}
    with Gateway(tmp_path, triton, **files) as gateway:

        def status(key):
            headers = {"Authorization": f"Bearer {key}".encode()}
            return gateway.http.get("/models", headers=headers).status_code

        for name in "a", "b":
            for key in "1", "2", "3", "4#whole", "6":
                assert status(name + key) == 200, key
            for key in "1  # for the search team", "4", "5":
                assert status(name + key) == 401, key
        assert status("\ufeff# another file") == 401
