"""Of the configs that Triton would accept, the ONNX backend loads each or says why it cannot."""

import importlib
import json
import random
from pathlib import Path

import numpy as np
from google.protobuf import json_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from gateway import supervisor
from tests.support.damage import ROUNDS, refusals, swap_a_value
from tests.support.onnx_models import graph, write_onnx

MODEL = "(float[n, 2] X) => (float[n] Y) { Y = ReduceMax <keepdims = 0> (X, axes) }"
CONFIG = {
    "max_batch_size": 4,
    "dynamic_batching": {"max_queue_delay_microseconds": 1},
    "default_model_filename": "model.onnx",
    "input": [{"name": "X", "data_type": "TYPE_FP32", "dims": [2], "optional": False}],
    "output": [{"name": "Y", "data_type": "TYPE_FP32", "dims": [1], "reshape": {"shape": []}}],
    "optimization": {"graph": {"level": 1}, "cuda": {"graphs": False}},
    "parameters": {
        name: {"string_value": "1"}
        for name in ("intra_op_thread_count", "execution_mode", "enable_mem_arena", "session.a")
    },
}
# No count is large, since it may become that of the threads.
VALUES = [None, True, 0, 1, -1, 2, [], {}, [-1], [2, 2], "", ".", "X", "Y", "-1", "2", "on", "1.5"]
VALUES += ["TYPE_INT8", "9" * 30, "a" * 5000, "\0"]


def test_damaged_configs(tmp_path, monkeypatch):
    def read(config):
        own.refuse_what_is_not_honoured(config)
        if not (config["input"] and config["output"]):
            own.complete(config, session.read_signature(folder, config))
        own.check(config, session.for_running(folder, config, None)[1])

    def as_triton_gives(text):
        message = json_format.Parse(text, ModelConfig())
        options = {"always_print_fields_with_no_presence": True}
        return json_format.MessageToDict(message, preserving_proto_field_name=True, **options)

    def damaged():
        while True:
            text = swap_a_value(json.loads(valid), rng, values)
            try:
                return as_triton_gives(text)
            except json_format.ParseError:
                continue

    monkeypatch.syspath_prepend(Path(supervisor.__file__).with_name("onnxruntime"))
    own, session = map(importlib.import_module, ["onnx_config", "onnx_session"])
    folder = write_onnx(tmp_path, "m", graph(MODEL, axes=np.array([1]))).parent
    rng, valid = random.Random(0), json.dumps(CONFIG)
    values = [json.dumps(value).encode() for value in VALUES]
    read(as_triton_gives(valid))
    assert 0.2 < refusals(read, (damaged() for _ in range(ROUNDS // 20)), own.CannotLoad) < 0.9
