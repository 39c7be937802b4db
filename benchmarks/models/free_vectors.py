"""Gives every text the same 384 floats, at next to no cost."""

import numpy as np
import triton_python_backend_utils as triton

VECTORS = np.tile(np.random.default_rng(0).normal(0, 0.05, 384).astype(np.float32), (64, 1))


class TritonPythonModel:
    def execute(self, requests):
        rows = (request.inputs()[0].shape()[0] for request in requests)
        return [triton.InferenceResponse([triton.Tensor("EMBEDDING", VECTORS[:n])]) for n in rows]
