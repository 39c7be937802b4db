"""A model that cannot load says why, and what to do."""

import subprocess

import pytest

from tests.support.onnx_models import classifier, convolution, graph, write_onnx
from tests.support.repository import parameters, tensor
from tests.support.servers import COMMAND, FEW_THREADS, Triton

pytestmark = pytest.mark.slow

ONE = 'backend: "onnxruntime" instance_group { count: 1 }\n'
SAME = graph("(float[n, 2] x) => (float[n, 2] y) { y = Identity (x) }")
FIXED = graph("(float[1, 2] x) => (float[1, 2] y) { y = Identity (x) }")
TWO = graph("(float[n] x, float[n] z) => (float[n] y) { y = Add (x, z) }")
FUTURE = graph("(float[n] x) => (float[n] y) { y = Identity (x) }")
FUTURE.ir_version = 99
Y = tensor("output", "y", "FP32", [-1, 2])
BATCH_INPUT = 'batch_input { kind: BATCH_ELEMENT_COUNT target_name: "n" data_type: TYPE_FP32'
TENSORRT = (
    'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } } }'
)
BATCHED = "max_batch_size: 4 " + tensor("output", "y", "FP32", [2])

CASES = {
    "zipmap": (lambda: classifier(zipmap=True), None, 'options={"zipmap": False}'),
    "bfloat16": (
        graph("(float[n] x) => (bfloat16[n] y) { y = Cast <to = 16> (x) }"),
        "",
        "cast to or from float32",
    ),
    "future": (FUTURE, "", "lower opset"),
    "pointer": (b"version https://git-lfs.example/spec/v1\n", "", "git lfs pull"),
    "damaged": (b"\xff" * 99, "", "check that the file is whole"),
    "absent": (SAME, 'default_model_filename: "other.onnx"', "set default_model_filename"),
    "name": (
        SAME,
        tensor("input", "X", "FP32", [-1, 2]) + Y,
        'input "X", and the ONNX file has only x',
    ),
    "type": (SAME, tensor("input", "x", "FP64", [-1, 2]) + Y, "is TYPE_FP32 in the ONNX file"),
    "dims": (SAME, tensor("input", "x", "FP32", [-1, 2]) + BATCHED, "write dims: [2], since"),
    "fixed": (FIXED, "max_batch_size: 4", "needs a free first axis"),
    "scalar": (
        graph("(float[n, 2] x, float k) => (float[n, 2] y) { y = Mul (x, k) }"),
        "max_batch_size: 4",
        'needs a free first axis, and input "k" is []',
    ),
    "no_rank": (graph("(float[] x) => (float[] y) { y = Identity (x) }"), "", '"x" no shape'),
    "missing": (TWO, tensor("input", "x", "FP32", [-1]), 'needs the input "z"'),
    "threads": (SAME, parameters(intra_op_thread_count="many"), "intra_op_thread_count"),
    "sequences": (SAME, "sequence_batching {}", "honour sequence_batching"),
    "tensorrt": (SAME, TENSORRT, "gpu_execution_accelerator"),
    "ragged": (
        SAME,
        tensor("input", "x", "FP32", [2], "allow_ragged_batch: true") + BATCHED,
        "honour input.allow_ragged_batch",
    ),
    "counts": (
        SAME,
        tensor("input", "x", "FP32", [2]) + BATCHED + BATCH_INPUT + ' source_input: "x" }',
        "honour batch_input",
    ),
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    explicit = "--model-control-mode=explicit"
    with Triton(tmp_path_factory.mktemp("triton"), {}, explicit, FEW_THREADS) as server:
        yield server


@pytest.mark.parametrize("name", CASES)
def test_a_failed_load_names_the_cause(triton, name):
    model, config, phrase = CASES[name]
    model = model() if callable(model) else model
    write_onnx(triton.repository, name, model, None if config is None else ONE + config)
    assert phrase in triton.request("POST", f"/v2/repository/models/{name}/load").json()["error"]


def test_doctor_shows_a_config_that_switches_batching_on(tmp_path):
    def doctor():
        command = [*COMMAND, "doctor", "--model-repository", tmp_path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    write_onnx(tmp_path, "iris", classifier())
    write_onnx(tmp_path, "fixed", FIXED)
    write_onnx(tmp_path, "pictures", convolution(), ONE + "dynamic_batching {}")
    report = doctor()
    assert report.count("config.pbtxt:") == 1
    shown = report.partition("iris/config.pbtxt:\n")[2].splitlines()
    (tmp_path / "iris/config.pbtxt").write_text("\n".join(x for x in shown[:6] if x[0] == " "))
    rows = [" ".join(line.split()) for line in doctor().splitlines()]
    for name in ("iris", "pictures"):
        assert f"merge {name} passed merged" in rows
        assert f"rows {name} passed the same answers together and apart" in rows
