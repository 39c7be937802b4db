"""Decodes a JPEG or PNG into a 64 by 64 thumbnail, and reports its width and height."""

import io
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from PIL import Image

MAX_PIXELS = 50_000_000


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [decode(request) for request in requests]


def decode(request: Any) -> Any:
    file = io.BytesIO(triton.get_input_tensor_by_name(request, "IMAGE").as_numpy().tobytes())
    try:
        with Image.open(file, formats=["JPEG", "PNG"]) as image:
            size = np.array(image.size, np.int32)
            if image.width * image.height > MAX_PIXELS:
                raise ValueError
            pixels = np.array(image.convert("RGB").resize((64, 64), Image.Resampling.BOX))
    except Exception:  # an uncaught exception would fail every request in the batch
        message = "IMAGE is not a whole JPEG or PNG file of up to 50 megapixels"
        return triton.InferenceResponse(
            error=triton.TritonError(message, triton.TritonError.INVALID_ARG)
        )
    return triton.InferenceResponse([triton.Tensor("PIXELS", pixels), triton.Tensor("SIZE", size)])
