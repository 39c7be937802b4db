"""Returns the first value of X, after 20 ms of work on the machine's last core, and on no other."""

import os
import time

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        return [triton.InferenceResponse([triton.Tensor("Y", x[:, :1].copy())]) for x in inputs]
