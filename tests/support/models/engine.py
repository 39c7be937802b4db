"""Decoupled: accepts each request at once, and answers from a thread unless `hang` is set."""

import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            threading.Thread(target=self.answer, args=[sender], daemon=True).start()

    def answer(self, sender):
        while (self.control / "hang").exists():
            time.sleep(0.05)
        response = triton.InferenceResponse([triton.Tensor("N", np.array([1], np.int32))])
        sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
