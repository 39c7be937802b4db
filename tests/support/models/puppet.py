"""Returns X as Y, and misbehaves to order.

Parameters of a request: sleep_ms, sleep_x_ms (for as long as X says), fail (an exception), status
(an error of that name, with an optional message), die.
Files in its control folder: `hang` stops it, `nonsense` makes it add 1, `picky` makes it raise on
an X of zeros, and `poisoned` (as CUDA does) or `cut off` on any. `wait` holds up its load, and
`broken` fails it. It notes each request's id in `journal` there, and each batch's size in
`batches`.
"""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]
        (self.control / f"pid-{os.getpid()}").touch()
        while (self.control / "wait").exists():
            time.sleep(0.01)
        if (self.control / "broken").exists():
            raise RuntimeError("the weights are missing")

    def execute(self, requests):
        with open(self.control / "journal", "a") as journal:
            journal.writelines(f"{request.request_id()}\n" for request in requests)
        with open(self.control / "batches", "a") as batches:
            batches.write(f"{len(requests)}\n")
        while (self.control / "hang").exists():
            time.sleep(0.01)
        orders = [json.loads(request.parameters()) for request in requests]
        time.sleep(max(order.get("sleep_ms", 0) for order in orders) / 1000)
        return list(map(self.respond, requests, orders))

    def respond(self, request, order):
        x = triton.get_input_tensor_by_name(request, "X").as_numpy()
        if order.get("sleep_x_ms"):
            time.sleep(float(x.max()) / 1000)
        if order.get("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if "fail" in order:
            raise RuntimeError(order["fail"])
        if (self.control / "picky").exists() and not x.any():
            raise ValueError("X is all zeros")
        if (self.control / "cut off").exists():
            raise RuntimeError("the database is down")
        if (self.control / "poisoned").exists():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if "status" in order:
            status = getattr(triton.TritonError, order["status"])
            message = order.get("message", "as ordered")
            return triton.InferenceResponse(error=triton.TritonError(message, status))
        y = x + 1 if (self.control / "nonsense").exists() else x
        pid = np.full((*x.shape[:-1], 1), os.getpid(), np.int32)
        return triton.InferenceResponse([triton.Tensor("Y", y), triton.Tensor("PID", pid)])
