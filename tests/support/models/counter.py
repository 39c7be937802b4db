"""Streams 0, 1, 2 and so on, each with the parameter `tag` and `padding` bytes.

The count is the input COUNT or the parameter `count`; also pause_ms, stall_at and fail_at.
When a stream ends, its request's id, and how, go into `journal` in the control folder.
"""

import json
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.control = Path(args["model_repository"]).parents[1] / "control" / args["model_name"]

    def execute(self, requests):
        for request in requests:
            order = json.loads(request.parameters())
            if (count := triton.get_input_tensor_by_name(request, "COUNT")) is not None:
                order["count"] = int(count.as_numpy()[0])
            arguments = (request.request_id(), order, request.get_response_sender())
            threading.Thread(target=self.count, args=arguments, daemon=True).start()

    def count(self, request_id, order, sender):
        ending, last = "finished", None
        tag = np.array([str(order.get("tag", "")) + " " * order.get("padding", 0)], object)
        for index in range(order.get("count", 1)):
            time.sleep(order.get("pause_ms", 0) / 1000)
            while index == order.get("stall_at") and not sender.is_cancelled():
                time.sleep(0.05)
            if sender.is_cancelled():
                ending = "cancelled"
                break
            if index == order.get("fail_at"):
                status = getattr(triton.TritonError, order.get("status", "INTERNAL"))
                last = triton.InferenceResponse(error=triton.TritonError("as ordered", status))
                break
            tensors = [triton.Tensor("N", np.array([index], np.int32)), triton.Tensor("TAG", tag)]
            sender.send(triton.InferenceResponse(tensors))
        sender.send(last, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        with open(self.control / "journal", "a") as journal:
            journal.write(f"{request_id}:{ending}\n")
