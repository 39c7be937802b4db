"""Generates until it is stopped, as TensorRT-LLM's backend does.

A request whose input `stop` is true, or that has the parameter `cancel`, ends the one with its id.
It reports success whether or not there is one. A decoupled one sends `began` first. A generation
ends with `stopped`, or with `finished` once the file `finish` is in its control folder. It notes
each request's id in `journal` there.
"""

import json
import threading
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def says(text):
    return triton.InferenceResponse([triton.Tensor("text_output", np.array([text], object))])


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]
        config = json.loads(args["model_config"])
        self.decoupled = triton.using_decoupled_model_transaction_policy(config)
        self.running = {}

    def execute(self, requests):
        for request in requests:
            request_id, sender = request.request_id(), request.get_response_sender()
            stop = triton.get_input_tensor_by_name(request, "stop")
            if request_id == "probe":
                sender.send(says("probed"), flags=FINAL)
            elif (stop and stop.as_numpy().any()) or "cancel" in json.loads(request.parameters()):
                self.running.pop(request_id, threading.Event()).set()
                sender.send(says("success"), flags=FINAL)
            else:
                stopped = self.running[request_id] = threading.Event()
                threading.Thread(target=self.generate, args=(sender, stopped), daemon=True).start()
                with open(self.control / "journal", "a") as journal:
                    journal.write(f"{request_id}\n")

    def generate(self, sender, stopped):
        if self.decoupled:
            sender.send(says("began"))
        while not stopped.wait(0.02) and not (self.control / "finish").exists():
            pass
        sender.send(says("stopped" if stopped.is_set() else "finished"), flags=FINAL)
