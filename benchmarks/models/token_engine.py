"""Has vLLM's tensors. It writes a request's first token at once, and then one in each step."""

import json
import queue
import threading
import time

import numpy as np
import triton_python_backend_utils as triton

STEP = 0.05


class TritonPythonModel:
    def initialize(self, _):
        self.arrived = queue.SimpleQueue()
        threading.Thread(target=self.run, daemon=True).start()

    def execute(self, requests):
        for request in requests:
            given = triton.get_input_tensor_by_name(request, "sampling_parameters").as_numpy()[0]
            stream = write(request.get_response_sender(), json.loads(given)["max_tokens"])
            if next(stream):
                self.arrived.put(stream)

    def run(self):
        streams = []
        while True:
            time.sleep(STEP - time.monotonic() % STEP)
            streams = [stream for stream in streams if next(stream)]
            streams += [self.arrived.get() for _ in range(self.arrived.qsize())]


def write(sender, tokens):
    """Yields whether it has more to write."""
    for left in reversed(range(tokens)):
        more = left > 0
        outputs = [
            triton.Tensor("text_output", np.array([b" word"], object)),
            triton.Tensor("finish_reason", np.array([b"None" if more else b"length"], object)),
            triton.Tensor("num_input_tokens", np.array([40], np.uint32)),
            triton.Tensor("num_output_tokens", np.array([1], np.uint32)),
        ]
        flags = 0 if more else triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        sender.send(triton.InferenceResponse(outputs), flags=flags)
        yield more
