"""Writes a token every 20 ms, and notes in `journal` how many each request asked for.

Decoupled, it reads `sampling_parameters` and streams from a thread, as vLLM does. Otherwise it
needs a positive `max_tokens`, as TensorRT-LLM does, and holds its instance until it is done. With
the parameter `prefix` in its config, it refuses a prompt that begins in any other way.
"""

import json
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

TOKEN_TAKES = 0.02


def value(request, name):
    tensor = triton.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy().item()


def text(words):
    return triton.InferenceResponse([triton.Tensor("text_output", np.array([words], object))])


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]
        config = json.loads(args["model_config"])
        self.decoupled = triton.using_decoupled_model_transaction_policy(config)
        self.prefix = config.get("parameters", {}).get("prefix", {}).get("string_value", "")

    def execute(self, requests):
        if not self.decoupled:
            return list(map(self.generate, requests))
        for request in requests:
            order = json.loads(value(request, "sampling_parameters") or "{}")
            tokens = self.noted(request, order.get("max_tokens", 16))
            arguments = (request.get_response_sender(), tokens)
            threading.Thread(target=self.stream, args=arguments, daemon=True).start()
        return None

    def noted(self, request, tokens):
        with open(self.control / "journal", "a") as journal:
            journal.write(f"{request.request_id()}:{tokens}\n")
        return tokens

    def generate(self, request):
        tokens = self.noted(request, value(request, "max_tokens"))
        if tokens <= 0:
            raise ValueError("max_tokens must be positive")
        if not value(request, "text_input").decode(errors="replace").startswith(self.prefix):
            raise ValueError(f"a prompt begins with {self.prefix}")
        time.sleep(tokens * TOKEN_TAKES)
        return text("word " * tokens)

    def stream(self, sender, tokens):
        for _ in range(tokens):
            time.sleep(TOKEN_TAKES)
            if sender.is_cancelled():
                break
            sender.send(text("word "))
        sender.send(flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
