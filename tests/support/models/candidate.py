"""Returns X as Y, a millionth higher for each later version, and misbehaves by version.

In its control folder, `hang-2` stops version 2. `flaky-2` makes it fail every second request,
`wrong-2` makes it add 1 to the last row, and `slow-2` makes it take 30 ms. Any version raises on
a negative X. It notes each request's id in `journal-2`.
"""

import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]
        self.version, self.count = int(args["model_version"]), 0

    def has(self, flag):
        return (self.control / f"{flag}-{self.version}").exists()

    def execute(self, requests):
        with open(self.control / f"journal-{self.version}", "a") as journal:
            journal.writelines(f"{request.request_id()}\n" for request in requests)
        while self.has("hang"):
            time.sleep(0.01)
        time.sleep(0.03 * self.has("slow"))
        return list(map(self.respond, requests))

    def respond(self, request):
        x = triton.get_input_tensor_by_name(request, "X").as_numpy()
        self.count += request.request_id() != "probe"
        flakes = self.has("flaky") and self.count % 2 and request.request_id() != "probe"
        if flakes or (x < 0).any():
            return triton.InferenceResponse(error=triton.TritonError("as ordered"))
        y = x + np.float32(1e-6 * (self.version - 1))
        y[-1] += self.has("wrong")
        return triton.InferenceResponse([triton.Tensor("Y", y)])
