"""Loads only once `wait` has gone from its control folder, and not at all if `broken` is there."""

import time
from pathlib import Path

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]
        (control / "loading").touch()
        while (control / "wait").exists():
            time.sleep(0.05)
        if (control / "broken").exists():
            raise RuntimeError("the weights are missing")

    def execute(self, requests):
        return [triton.InferenceResponse(request.inputs()) for request in requests]
