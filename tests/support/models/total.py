"""Keeps a running total of X for each sequence, and says which process holds it."""

import os

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, _):
        self.totals = {}

    def execute(self, requests):
        return list(map(self.step, requests))

    def step(self, request):
        sequence = request.correlation_id()
        if request.flags() & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            self.totals[sequence] = 0
        self.totals[sequence] += triton.get_input_tensor_by_name(request, "X").as_numpy().item()
        values = {"TOTAL": self.totals[sequence], "PID": os.getpid()}
        return triton.InferenceResponse(
            [triton.Tensor(name, np.array([[value]], np.int32)) for name, value in values.items()]
        )
