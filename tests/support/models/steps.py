"""Answers each step of a sequence with the first values of all its steps so far.

If it is decoupled, it answers no step until the sequence's last has come.
"""

import json
import time

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.decoupled = triton.using_decoupled_model_transaction_policy(config)
        self.seen, self.unanswered = {}, {}

    def execute(self, requests):
        time.sleep(0.02)
        responses = list(map(self.step, requests))
        return None if self.decoupled else responses

    def step(self, request):
        sequence, flags = request.correlation_id(), request.flags()
        # Triton fills an empty slot of the batch with a request of the sequence 0.
        if flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START or not sequence:
            self.seen[sequence], self.unanswered[sequence] = [], []
        self.seen[sequence].append(triton.get_input_tensor_by_name(request, "X").as_numpy().flat[0])
        seen = np.array([self.seen[sequence]], np.int32)
        response = triton.InferenceResponse([triton.Tensor("SEEN", seen)])
        if not self.decoupled:
            return response
        self.unanswered[sequence].append((request.get_response_sender(), response))
        if flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            for sender, held in self.unanswered.pop(sequence):
                sender.send(held, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        return None
