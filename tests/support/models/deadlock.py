"""Each request waits on the thread pool from inside it, so a batch of eight never ends."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]
        self.pool = ThreadPoolExecutor(8)

    def execute(self, requests):
        with open(self.control / "batches", "a") as batches:
            batches.write(f"{len(requests)}\n")
        outputs = self.pool.map(self.run, [request.inputs() for request in requests])
        return [triton.InferenceResponse(tensors) for tensors in outputs]

    def run(self, tensors):
        time.sleep(0.01)
        return self.pool.submit(list, tensors).result()
