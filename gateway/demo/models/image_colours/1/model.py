"""A thumbnail's mean colour, and up to five of its main colours, commonest first."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [summarise(request) for request in requests]


def summarise(request: Any) -> Any:
    pixels = triton.get_input_tensor_by_name(request, "PIXELS").as_numpy().reshape(-1, 3)
    bins = (pixels // 64) @ np.array([16, 4, 1])
    counts = np.bincount(bins)
    common = [shade for shade in np.argsort(-counts)[:5] if counts[shade]]
    means = [pixels[bins == shade].mean(axis=0).round().astype(np.uint8) for shade in common]
    palette = np.array(["#" + mean.tobytes().hex() for mean in means], object)
    mean_rgb = pixels.mean(axis=0).astype(np.float32)
    return triton.InferenceResponse(
        [triton.Tensor("MEAN_RGB", mean_rgb), triton.Tensor("PALETTE", palette)]
    )
