import contextlib
import io
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image
from tritonclient.grpc import InferenceServerClient

from gateway.config.settings import Settings
from gateway.demo import fetch_weights
from gateway.demo.grpc_port import DemoGrpcPort
from tests.support.client import assert_error, events
from tests.support.servers import COMMAND, Gateway, free_port, is_running, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    try:
        fetch_weights()  # here, so that a slow download does not count against the start
        env = {}
    except ConnectionError:
        env = {"HF_HUB_OFFLINE": "1"}
    with Gateway(tmp_path_factory.mktemp("demo"), arguments=["demo"], env=env) as server:
        yield server


def paste_the_printed_line(demo):
    line = wait_for(lambda: re.search(r"^ *curl (\S+) -d '(.*)'$", demo.log(), re.MULTILINE))
    assert line[1] == f"localhost:{demo.port}/infer"
    return demo.http.post("/infer", content=line[2]).json()


def test_a_cat_is_nearer_to_a_kitten_than_to_tax_law(demo):
    if "Starting without" in demo.log():
        pytest.skip("the weights of all-MiniLM-L6-v2 cannot be fetched here")
    cat, kitten = np.array(paste_the_printed_line(demo)["outputs"]["EMBEDDING"])
    tax_law = np.array(demo.infer("embed", {"TEXT": "tax law"}).json()["outputs"]["EMBEDDING"])
    assert tax_law.shape == (384,)
    assert demo.http.get("/models/embed").json()["merged"]
    assert cat @ kitten > 0.7 > 0.3 > cat @ tax_law
    many = demo.infer("embed", {"TEXT": ["a cat", "tax law"] * 500}).json()["outputs"]["EMBEDDING"]
    np.testing.assert_allclose(many, [cat, tax_law] * 500, atol=1e-5)


def test_the_three_lines_in_the_readme_work(demo):
    if "Starting without" in demo.log():
        pytest.skip("the weights of all-MiniLM-L6-v2 cannot be fetched here")
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    lines = re.search(r"```python\n(from openai.*?)```", readme, re.DOTALL)[1]
    exec(lines.replace("http://localhost:8080", demo.url), names := {})
    names["client"].close()
    expected = demo.infer("embed", {"TEXT": "a cat"}).json()["outputs"]["EMBEDDING"]
    np.testing.assert_allclose(names["vector"], expected, atol=1e-6)


def test_the_ensemble_decodes_a_jpeg_and_a_broken_one_is_a_400(demo):
    file = io.BytesIO()
    Image.new("RGB", (90, 40), (200, 20, 20)).save(file, "JPEG")
    whole, broken = (
        demo.http.post("/infer?model=image_summary", files={"IMAGE": data})
        for data in (file.getvalue(), file.getvalue()[:-40])
    )
    assert whole.json()["outputs"]["SIZE"] == [90, 40]
    assert whole.json()["outputs"]["MEAN_RGB"] == pytest.approx([200, 20, 20], abs=2)
    assert_error(broken, 400, "invalid_request", "not a whole JPEG")


def test_the_audio_model_cuts_out_silence(demo):
    tone = np.sin(np.arange(8000)).round(3)
    audio = np.concatenate([np.zeros(16_000), tone, np.zeros(8000), tone])
    outputs = demo.infer("audio_segments", {"AUDIO": audio.tolist()}).json()["outputs"]
    assert outputs == {"SEGMENTS": [[1, 1.5], [2, 2.5]], "SOUND": [*tone, *tone]}


def test_the_streaming_model_spells(demo):
    reply = demo.infer("spell", {"TEXT": "go"}, {"Accept": "text/event-stream"})
    words = [data["outputs"]["WORD"] for name, data in events(reply.iter_lines()) if not name]
    assert words == [["Golf"], ["Oscar"]]


def test_every_example_in_the_openapi_document_works(demo):
    tried = set()
    for path, operations in demo.http.get("/openapi.json").json()["paths"].items():
        post = operations.get("post", {})
        body = post.get("requestBody", {}).get("content", {}).get("application/json", {})
        url = (
            path.format_map({p["name"]: p.get("example") for p in post.get("parameters", [])})
            if body
            else ""
        )
        examples = [each["value"] for each in body.get("examples", {}).values()]
        for example in filter(None, [*examples, body.get("example")]):
            if example.get("model") != "embed" or "Starting without" not in demo.log():
                reply = demo.http.post(url, json=example)
                assert reply.status_code == 200 and '"error"' not in reply.text, (url, reply.text)
                tried.add(url)
    assert {"/v1/rerank", "/v1/chat/completions", "/v2/models/shout/infer"} < tried


def test_a_grpc_client_can_use_the_printed_address(demo):
    line = wait_for(lambda: re.search(r"gRPC clients can connect to (\S+)\.", demo.log()))
    with InferenceServerClient(line[1]) as client:
        assert client.is_model_ready("spell")


def test_each_demo_finds_a_grpc_port_of_its_own():
    def port_of(chooser, **given):
        return chooser(Settings(host=host, **given)).grpc_port

    host = f"127.{os.getpid() % 250 + 1}.80.81"  # so that a real demo does not interfere
    with contextlib.ExitStack() as stack:
        demos = [stack.enter_context(contextlib.closing(DemoGrpcPort())) for _ in range(4)]
        assert port_of(demos[0], grpc_port=9001) == 9001
        with socket.create_server((host, 8081)):
            displaced = port_of(demos[0])
        ports = [displaced, port_of(demos[1], port=9000), port_of(demos[2]), port_of(demos[3])]
        assert len(set(ports) - {None}) == 4 and ports[2] == 8081
        assert port_of(demos[0]) == displaced


def test_without_a_network_it_offers_another_model_and_ctrl_c_leaves_nothing(tmp_path):
    env = {"HF_HOME": str(tmp_path / "cache"), "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    (scratch := tmp_path / "tmp").mkdir()
    with Gateway(tmp_path, arguments=["demo"], env={**env, "TMPDIR": str(scratch)}) as demo:
        assert "Starting without the `embed` model" in demo.log()
        assert paste_the_printed_line(demo)["outputs"]["SEGMENTS"]
        demo.infer("audio_segments", {"AUDIO": [0.5] * 100_000})
        family = demo.family()
        mapped = {m.path for p in family for m in p.memory_maps() if m.path.startswith("/dev/shm/")}
        assert len(mapped) > 1
        assert demo.stop(signal.SIGINT) == 0
    assert not any(map(is_running, family))
    assert not any(Path(path).exists() for path in mapped)
    assert [
        path.name for path in scratch.rglob("*") if "triton" in str(path)[len(str(scratch)) :]
    ] == [f"triton-gateway-{psutil.Process().uids().real}"]


def test_a_port_in_use_or_a_missing_file_is_one_clear_line(tmp_path):
    (keyless := tmp_path / "keyless.yaml").write_text("auth: {api_keys_file: none.txt}")
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        for arguments, phrase in (
            (["demo", "--port", str(taken.getsockname()[1])], "already in use"),
            (["serve", "--model-repository", "no/such"], "no/such is not a folder"),
            (["triton", "no/such"], "no/such is not a folder"),
            (["serve", "--config", "no.yaml"], "cannot read the config file no.yaml"),
            (["serve", "--config", str(keyless)], "cannot read auth.api_keys_file"),
            (["serve", "--workers", "0"], "bad setting workers"),
        ):
            run = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=60)
            assert (run.returncode, run.stderr.count("\n")) == (1, 1), run.stderr
            assert phrase in run.stderr
