"""Returns its inputs, after 10 ms for each value of X. It notes their rows in `journal`."""

import time
from pathlib import Path

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]

    def execute(self, requests):
        for request in requests:
            x = triton.get_input_tensor_by_name(request, "X").as_numpy()
            time.sleep(0.01 * x.size)
            with open(self.control / "journal", "a") as journal:
                journal.write(f"{len(x)}\n")
        return [triton.InferenceResponse(request.inputs()) for request in requests]
