"""Each field of a model's config that shapes a request or a reply means the same on both ports."""

import numpy as np
import pytest
from google.protobuf.json_format import ParseDict
from tritonclient.grpc.model_config_pb2 import ModelConfig

from gateway.triton import model_config
from tests.newer_triton.front_ends import NEWER_FRONT_ENDS
from tests.support.client import assert_error, binary_request, events
from tests.support.ports import Ports, entry, meaning, seen
from tests.support.repository import (
    ModelSource,
    both,
    counter,
    ensemble,
    tensor,
    witness,
    write_model,
)
from tests.support.servers import FEW_THREADS, Gateway, Triton

pytestmark = pytest.mark.slow

X = both("X", "INT32", [-1])
STEP = both("X", "INT32", [1])
BATCHED = "max_batch_size: 4\n"
OPTIONAL = "optional: true"
ODD_NAMES = ["Odd.name-v2_(x)+y@z:1", "stats", "infer", "versions", "7"]


def takes(name, dims=(-1,), more=""):
    return tensor("input", name, "INT32", list(dims), more)


def gives(name, dims=(-1,)):
    return tensor("output", name, "INT32", list(dims))


def report(name="SEEN"):
    return tensor("output", name, "BYTES", [1])


def controls(id_type):
    return f"""
      control_input {{ name: "START" control {{ fp32_false_true: [0.1, 1] }} }}
      control_input {{ name: "END" control {{ kind: 2 int32_false_true: [0, 1] }} }}
      control_input {{ name: "READY" control {{ kind: 1 bool_false_true: [false, true] }} }}
      control_input {{ name: "ID" control {{ kind: 3 data_type: TYPE_{id_type} }} }}"""


def sequences(config):
    return f"sequence_batching {{ max_sequence_idle_microseconds: 60000000 {config} }}\n"


MODELS = {
    "ragged": witness(
        BATCHED
        + both("X", "INT32", [-1], "allow_ragged_batch: true")
        + """dynamic_batching {}
        batch_input { kind: BATCH_ITEM_SHAPE target_name: "SHAPES" data_type: TYPE_INT32
                      source_input: "X" }
        batch_output { target_name: "X" source_input: "X" }"""
    ),
    "reshaped": witness(
        BATCHED
        + takes("X", [-1, 4], "reshape { shape: [-1, 2, 2] }")
        + tensor("output", "X", "INT32", [-1, 4], "reshape { shape: [-1, 2, 2] }")
        + takes("ONE", [1], "reshape { shape: [] }")
    ),
    "optional": witness(
        both("X", "INT32", [-1], OPTIONAL)
        + takes("SCALAR", [1], OPTIONAL)
        + takes("IMAGE", [1, 2, 3], "format: FORMAT_NHWC optional: true")
        + takes("a b/é:0", more=OPTIONAL)
        + takes("timeout", more=OPTIONAL)
    ),
    # Triton allows these two kinds of tensor on TensorRT's platform, whichever backend runs it.
    "tensorrt": witness(
        'platform: "tensorrt_plan" default_model_filename: "model.py"\n'
        + BATCHED
        + X
        + both("SIZE", "INT32", [2], "is_shape_tensor: true optional: true")
        + takes("PADDED", [3, 1, 1], "is_non_linear_format_io: true optional: true")
    ),
    "labelled": witness(
        BATCHED
        + tensor("input", "X", "FP32", [-1])
        + tensor("output", "X", "FP32", [-1], 'label_filename: "labels.txt"')
    ),
    "queued": witness(
        BATCHED
        + X
        + """
        instance_group { name: "spare" kind: KIND_CPU passive: true host_policy: "cpu" }
        dynamic_batching {
          preferred_batch_size: [2, 4] max_queue_delay_microseconds: 1000
          priority_levels: 3 default_priority_level: 2
          default_queue_policy { timeout_action: DELAY default_timeout_microseconds: 1
                                 allow_timeout_override: true max_queue_size: 9 }
          priority_queue_policy { key: 1 value { default_timeout_microseconds: 60000000 } }
        }"""
    ),
    # Every field that only tunes how a model runs. These show in its config alone.
    "tuned": witness(
        X
        + """
        optimization { graph { level: -1 } priority: PRIORITY_MAX eager_batching: true
          gather_kernel_buffer_threshold: 3 input_pinned_memory { enable: false }
          cuda { graphs: true graph_spec { batch_size: 1 input { key: "X" value { dim: [2] } }
                 graph_lower_bound { input { key: "X" value { dim: [1] } } } } }
          execution_accelerators { cpu_execution_accelerator {
            name: "openvino" parameters { key: "a" value: "b" } } } }
        model_warmup { name: "zeros" batch_size: 1 count: 2
          inputs { key: "X" value { data_type: TYPE_INT32 dims: [3] zero_data: true } } }
        parameters { key: "é" value { string_value: "1" } }
        metric_tags { key: "team" value: "search" }
        cc_model_filenames { key: "7.5" value: "model.py" }
        default_model_filename: "model.py"
        model_operations {} model_transaction_policy {}"""
    ),
    "versioned": witness(X + "version_policy { specific { versions: [1, 10] } }"),
    "self_described": ModelSource("self_described", ""),
    "direct": witness(
        BATCHED
        + STEP
        + sequences(
            "direct { max_queue_delay_microseconds: 100 minimum_slot_utilization: 0.1 }"
            + controls("UINT64")
        )
    ),
    "oldest": witness(
        BATCHED
        + STEP
        + sequences(
            "oldest { max_candidate_sequences: 4 preferred_batch_size: 2 preserve_ordering: true }"
            + controls("STRING")
        )
    ),
    # The Python backend gets the initial state at every step: it cannot write a new one.
    "stateful": witness(
        BATCHED
        + STEP
        + sequences(
            """state { input_name: "BEFORE" output_name: "AFTER" data_type: TYPE_INT32 dims: 1
              initial_state { name: "zero" data_type: TYPE_INT32 dims: 1 zero_data: true } }"""
        )
    ),
    "iterative": witness(STEP + sequences("iterative_sequence: true oldest {}")),
    "streaming": counter(with_input=True),
    "inner": ensemble(
        takes("A") + gives("B") + report() + "version_policy { all {} }",
        ("versioned", {"X": "A"}, {"X": "B", "SEEN": "SEEN"}, 1),
    ),
    "nested": ensemble(
        takes("X") + gives("Y") + report() + report("LAST"),
        ("inner", {"A": "X"}, {"B": "between", "SEEN": "SEEN"}),
        ("versioned", {"X": "between"}, {"X": "Y", "SEEN": "LAST"}),
    ),
    "optional_ensemble": ensemble(
        takes("A", more=OPTIONAL) + takes("B", [1], OPTIONAL) + report(),
        ("optional", {"X": "A", "timeout": "B"}, {"SEEN": "SEEN"}),
    ),
    "labelled_ensemble": ensemble(
        BATCHED + tensor("input", "A", "FP32", [-1]) + tensor("output", "X", "FP32", [-1]),
        ("labelled", {"X": "A"}, {"X": "X"}),
    ),
    # It has no batch axis of its own, over a step that has.
    "unbatched_ensemble": ensemble(
        takes("A", [-1, -1]) + gives("B", [-1, -1]), ("queued", {"X": "A"}, {"X": "B"})
    ),
    "partly_stateful": ensemble(
        BATCHED + takes("X", [1]) + gives("COPY", [1]) + gives("LATER", [1]) + report(),
        ("ragged", {"X": "between"}, {"X": "LATER"}),
        ("queued", {"X": "X"}, {"X": "COPY"}),
        ("stateful", {"X": "X"}, {"X": "between", "SEEN": "SEEN"}),
    ),
    "streaming_ensemble": ensemble(
        takes("COUNT", [1]) + gives("Y"),
        ("streaming", {"COUNT": "COUNT"}, {"N": "N"}),
        ("tuned", {"X": "N"}, {"X": "Y"}),
    ),
    **{
        name: ensemble(takes("A") + gives("B"), ("tuned", {"X": "A"}, {"X": "B"}))
        for name in ODD_NAMES
    },
}


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    triton = Triton(tmp_path_factory.mktemp("triton"), MODELS, FEW_THREADS)
    (triton.repository / "labelled/labels.txt").write_text("cat\ncafé: au lait\n")
    for version in (2, 10):
        write_model(triton.repository, "versioned", MODELS["versioned"], version)
    with triton, Gateway(tmp_path_factory.mktemp("gateway"), triton) as gateway:
        yield Ports(gateway, triton)


def ints(data, name="X"):
    return entry(name, "INT32", data)


def with_numbers_for_dims(fields):
    """In two places, Triton writes them as strings."""
    return {k: list(map(int, v)) if k in ("dim", "dims") else v for k, v in fields.items()}


@pytest.mark.parametrize("model", MODELS)
def test_metadata_config_and_readiness(ports, model):
    ports.same_json("GET", f"/v2/models/{model}/versions/1")
    ours, theirs = ports.served("GET", f"/v2/models/{model}/config")
    assert ours.json() == theirs.json(object_hook=with_numbers_for_dims)
    ports.served("GET", f"/v2/models/{model}/ready")


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        ("ragged", [ints([[1, 2, 3]])]),
        ("ragged", [ints([[], []])]),
        ("reshaped", [ints([[[1, 2, 3, 4]], [[5, 6, 7, 8]]]), ints([[1], [2]], "ONE")]),
        ("tensorrt", [ints([[1]]), ints([640, 480], "SIZE")]),
        ("optional", []),
        ("optional", [ints([5], "SCALAR"), ints([[[1, 2, 3], [4, 5, 6]]], "IMAGE")]),
        ("optional", [ints([1], "a b/é:0"), ints([2], "timeout"), ints([])]),
        ("tuned", [ints([1, 2])]),
        ("self_described", [ints([[1], [2]])]),
        ("nested", [ints([1, 2])]),
        ("optional_ensemble", [ints([1], "B")]),
        ("unbatched_ensemble", [ints([[1], [2]], "A")]),
        *[(name, [ints([1], "A")]) for name in ODD_NAMES],
    ],
)
def test_infer(ports, model, inputs):
    ports.same(model, *inputs)
    ports.same(model, *inputs, id="7", parameters={"binary_data_output": True, "a": 0.5})


@pytest.mark.parametrize(
    ("model", "body"),
    [
        ("reshaped", {"X": [1, 2, 3, 4, 5, 6, 7, 8], "ONE": 1}),
        ("optional", {"SCALAR": 1, "IMAGE": [1, 2, 3, 4, 5, 6], "timeout": 3, "other": 1}),
        ("nested", {"X": [[1], [2]]}),
        ("iterative", {"X": 1}),
    ],
)
def test_generate(ports, model, body):
    ours, theirs = (
        r.json() for r in ports.served("POST", f"/v2/models/{model}/generate", json=body)
    )
    if model == "iterative":  # Triton makes up a sequence id for each request
        del ours["SEEN"], theirs["SEEN"]
    assert ours == theirs


def test_generate_with_an_empty_list(ports):
    ours, theirs = ports.ask("POST", "/v2/models/optional/generate", json={"X": []})
    assert ours.json()["X"] == []
    if NEWER_FRONT_ENDS:  # they drop the tensor's shape, and the core refuses that
        assert theirs.status_code == 400 and "Expected [-1], got []" in theirs.text
    else:
        assert ours.json() == theirs.json()


def test_a_raw_request_is_shaped_by_the_config(ports):
    headers = {"Inference-Header-Content-Length": "0"}
    for model in ("ragged", "nested"):
        ports.same_reply(model, content=np.arange(3, dtype=np.int32).tobytes(), headers=headers)


def test_a_shape_tensor_has_no_batch_axis(ports):
    ports.same("tensorrt", ints([[1], [2], [3]]), ints([640, 480], "SIZE"), outputs=[{"name": "X"}])


def test_a_padded_layout_may_have_more_bytes_than_its_shape(ports):
    inputs = {"X": ("INT32", (1, 1), bytes(4)), "PADDED": ("INT32", (1, 3, 1, 1), bytes(16))}
    ports.same_reply("tensorrt", **binary_request(inputs))


@pytest.mark.parametrize("count", [1, 3, 2**32 - 1])
@pytest.mark.parametrize(("model", "name"), [("labelled", "X"), ("labelled_ensemble", "A")])
def test_labels(ports, model, name, count):
    scores = entry(name, "FP32", [[0.5, 2, 1], [3, 2, 1]])
    body = ports.same(
        model, scores, outputs=[{"name": "X", "parameters": {"classification": count}}]
    )
    assert body["outputs"][0]["data"][0] == "2.000000:1:café: au lait"


@pytest.mark.parametrize("priority", [0, 1, 3, 4, 2**64 - 1])
@pytest.mark.parametrize("timeout", [0, 60_000_000])
def test_priorities_and_queue_timeouts(ports, priority, timeout):
    body = ports.same("queued", ints([[1]]), parameters={"priority": priority, "timeout": timeout})
    assert seen(body)["timeout"] == timeout


def test_the_longest_timeout(ports):
    ports.same("queued", ints([[1]]), parameters={"timeout": 2**64 - 1}, outputs=[{"name": "X"}])


def test_a_passive_instance_adds_no_capacity(ports):
    config = ParseDict(
        ports.triton.request("GET", "/v2/models/queued/config").json(), ModelConfig()
    )
    assert len(config.instance_group) == 2
    assert model_config._describe(config, "1", {}).instances == 1


def test_versions(ports):
    for path, version in (("", "10"), ("/versions/1", "1"), ("/versions/010", "10")):
        assert seen(ports.same(f"versioned{path}", ints([1])))["version"] == version
    assert ports.same_json("GET", "/v2/models/versioned")["versions"] == ["1", "10"]
    assert [r.status_code for r in ports.infer("versioned/versions/2", ints([1]))] == [404, 404]
    ports.same_json("POST", "/v2/repository/index")


@pytest.mark.parametrize(
    ("model", "sequence"),
    # The Python backend can read a string id from a control input only if it has all 128 bytes.
    [("direct", 2**64 - 1), ("oldest", "é" * 64), ("stateful", 5), ("partly_stateful", "a")],
)
def test_sequences(ports, model, sequence):
    def run(server):
        for step in (1, 2, 3):
            flags = {"sequence_start": step == 1, "sequence_end": step == 3}
            body = {"inputs": [ints([[step]])], "parameters": {"sequence_id": sequence, **flags}}
            reply = ports.gateway.http.post(f"{server.url}/v2/models/{model}/infer", json=body)
            assert reply.status_code == 200, reply.text
            yield meaning(reply)

    ours, theirs = list(run(ports.gateway)), list(run(ports.triton))
    assert ours == theirs
    assert [seen(body)["sequence"] for body in ours] == [[sequence, flag] for flag in (1, 0, 2)]
    assert ("BEFORE" if "stateful" in model else "START") in seen(ours[0])["inputs"]
    # Triton never answers if it refuses one of two steps that start together, so want only one.
    for parameters in ({}, {"sequence_id": sequence}):
        ports.both_refuse(model, ints([[1]]), parameters=parameters, outputs=[{"name": "SEEN"}])


def test_requests_that_need_no_sequence_id(ports):
    ports.same("iterative", ints([1]), outputs=[{"name": "X"}])
    # Triton leaves out the steps that no wanted output depends on.
    ports.same("partly_stateful", ints([[1]]), outputs=[{"name": "COPY"}])
    body = {"inputs": [ints([[1]])], "outputs": [{"name": "COPY"}, {"name": "LATER"}]}
    reply = ports.gateway.http.post("/v2/models/partly_stateful/infer", json=body)
    assert_error(reply, 400, "invalid_request", "needs the parameter sequence_id")


@pytest.mark.parametrize("sequence", [0, "", 7, "a"])
def test_a_stateless_model_may_be_sent_a_sequence_id(ports, sequence):
    parameters = {"sequence_id": sequence, "sequence_start": True}
    ports.same("tuned", ints([1]), parameters=parameters)
    ports.same("inner", ints([1], "A"), parameters=parameters)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_an_ensemble_that_streams(ports, count):
    path = "/v2/models/streaming_ensemble/generate_stream"
    ours, theirs = (
        list(events(r.iter_lines())) for r in ports.served("POST", path, json={"COUNT": count})
    )
    assert ours == theirs
    assert [event["Y"] for _, event in ours if "Y" in event] == list(range(count))


def test_statistics(ports):
    def outline(value):  # probes move the numbers
        if isinstance(value, dict):
            return {key: outline(item) for key, item in value.items()}
        return list(map(outline, value)) if isinstance(value, list) else type(value)

    for path in ("stats", "versioned/stats", "versioned/versions/1/stats", "stats/stats"):
        ours, theirs = ports.served("GET", f"/v2/models/{path}")
        assert outline(ours.json()) == outline(theirs.json())
