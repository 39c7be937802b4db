"""What the bundled Triton's ONNX backend, and the gateway, add to a bare InferenceSession.run.

One caller sends binary tensors, one request at a time. The three ways take turns.
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
import onnxruntime
from tritonclient import grpc, utils

from benchmarks.measure import print_machine, print_table
from benchmarks.servers import scratch
from gateway.demo import fetch_weights
from tests.support.onnx_models import classifier, convolution, write_onnx
from tests.support.servers import Gateway, Triton, free_port


def cases():
    ids = np.arange(1000, 1032)[None]
    tokens = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return {
        "iris": ("A scikit-learn classifier, 1 row", classifier(), {"X": np.ones((1, 4), "f")}),
        "conv": (
            "A convolution, 224 by 224",
            convolution(),
            {"pixels": np.ones((1, 3, 224, 224), "f")},
        ),
        "minilm": ("MiniLM, 32 tokens", fetch_weights()[1].read_bytes(), tokens),
    }


def as_inputs(arrays):
    return [
        grpc.InferInput(name, each.shape, utils.np_to_triton_dtype(each.dtype)).set_data_from_numpy(
            each
        )
        for name, each in arrays.items()
    ]


def median_ms(calls, rounds):
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    return [statistics.median(own) * 1000 for own in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    rounds, models, port = parser.parse_args().rounds, cases(), free_port()
    print_machine()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # as in the backend
    with scratch() as folder:
        triton, rows = Triton(folder / "triton", {}), []
        files = {
            name: write_onnx(triton.repository, name, each[1]) for name, each in models.items()
        }
        with (
            triton,
            Gateway(folder / "gateway", triton, grpc_port=port),
            grpc.InferenceServerClient(triton.address) as direct,
            grpc.InferenceServerClient(f"127.0.0.1:{port}") as through,
        ):
            for name, (title, _, arrays) in models.items():
                calls = [
                    partial(onnxruntime.InferenceSession(files[name], options).run, None, arrays)
                ]
                calls += [
                    partial(each.infer, name, as_inputs(arrays)) for each in (direct, through)
                ]
                rows.append([title, *(f"{ms:.2f} ms" for ms in median_ms(calls, rounds))])
    print_table(["Model", "`InferenceSession.run`", "Triton's gRPC port", "The gateway's"], rows)


if __name__ == "__main__":
    main()
