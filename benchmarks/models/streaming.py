"""Decoupled: returns the first value of X five times, over the seconds in the file `pace`.

A model named `engine` runs each stream in a thread, as vLLM does. Any other holds its instance.
"""

import threading
import time
from pathlib import Path

import triton_python_backend_utils as triton

RESPONSES = 5


class TritonPythonModel:
    def initialize(self, args):
        self.pace = Path(args["model_repository"], "pace")
        self.is_engine = args["model_name"] == "engine"

    def execute(self, requests):
        for request in requests:
            arguments = request.inputs()[0].as_numpy()[:, :1].copy(), request.get_response_sender()
            if self.is_engine:
                threading.Thread(target=self.stream, args=arguments, daemon=True).start()
            else:
                self.stream(*arguments)

    def stream(self, y, sender):
        pause = float(self.pace.read_text()) / RESPONSES
        for _ in range(RESPONSES):
            sender.send(triton.InferenceResponse([triton.Tensor("Y", y)]))
            time.sleep(pause)
        sender.send(flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
