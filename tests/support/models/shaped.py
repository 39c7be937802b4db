"""Answers with an output Y of any shape, whatever its config says, and notes each run.

The parameter `shape` is a JSON list, in which "n" stands for the first value of X and "rows" for
the size of the batch. Every value of Y is n. With `odd_datatype`, an odd n gives FP64.
"""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]

    def execute(self, requests):
        return list(map(self.respond, requests))

    def respond(self, request):
        with open(self.control / "journal", "a") as journal:
            journal.write(f"{request.request_id()}\n")
        order = json.loads(request.parameters())
        x = triton.get_input_tensor_by_name(request, "X").as_numpy()
        words = {"n": int(x.flat[0]), "rows": len(x)}
        shape = [words.get(length, length) for length in json.loads(order.get("shape", "[1]"))]
        dtype = np.float64 if order.get("odd_datatype") and words["n"] % 2 else np.float32
        return triton.InferenceResponse([triton.Tensor("Y", np.full(shape, words["n"], dtype))])
