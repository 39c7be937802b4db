"""Answers each item with its own version, and with the number of its sequence's steps so far.

The file `hang` in its control folder stops version 1, after it has noted the call in `journal`.
"""

import json
import time
from collections import Counter
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]
        self.version, self.steps = int(args["model_version"]), Counter()
        config = json.loads(args["model_config"])
        self.decoupled = triton.using_decoupled_model_transaction_policy(config)

    def execute(self, requests):
        with open(self.control / "journal", "a") as journal:
            journal.writelines(f"{request.request_id()}\n" for request in requests)
        while self.version == 1 and (self.control / "hang").exists():
            time.sleep(0.01)
        responses = list(map(self.respond, requests))
        if not self.decoupled:
            return responses
        for request, response in zip(requests, responses, strict=True):
            request.get_response_sender().send(
                response, triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            )
        return None

    def respond(self, request):
        sequence = request.correlation_id()
        if request.flags() & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            self.steps[sequence] = 0
        self.steps[sequence] += 1
        if json.loads(request.parameters()).get("fail"):
            return triton.InferenceResponse(error=triton.TritonError("as ordered"))
        rows = [[self.version, self.steps[sequence]]] * len(request.inputs()[0].as_numpy())
        return triton.InferenceResponse([triton.Tensor("OUT", np.array(rows, np.float32))])
