"""Decoupled, but holds its instance for 250 ms a stream. It notes each id in `journal`."""

import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]

    def execute(self, requests):
        for request in requests:
            with open(self.control / "journal", "a") as journal:
                journal.write(f"{request.request_id()}\n")
            sender = request.get_response_sender()
            sender.send(triton.InferenceResponse([triton.Tensor("N", np.array([0], np.int32))]))
            time.sleep(0.25)
            sender.send(flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
