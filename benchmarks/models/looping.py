"""Returns X as Y. It takes 2 ms over each request, however many rows that has.

A negative value makes it raise, which fails the whole of Triton's batch.
"""

import time

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return list(map(self.respond, requests))

    def respond(self, request):
        time.sleep(0.002)
        x = request.inputs()[0].as_numpy()
        if x.min() < 0:
            raise ValueError("X is negative")
        return triton.InferenceResponse([triton.Tensor("Y", x)])
