"""Cuts the silence out of mono audio: the samples kept, and each stretch's start and end (s)."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton

FRAMES_PER_SECOND = 50
SILENCE = 0.01  # -40 dB of full scale


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [cut_silence(request) for request in requests]


def cut_silence(request: Any) -> Any:
    audio = triton.get_input_tensor_by_name(request, "AUDIO").as_numpy()
    given_rate = triton.get_input_tensor_by_name(request, "SAMPLE_RATE")
    rate = 16_000 if given_rate is None else int(given_rate.as_numpy()[0])
    if not FRAMES_PER_SECOND <= rate <= 384_000:
        message = f"SAMPLE_RATE must be from {FRAMES_PER_SECOND} to 384000"
        return triton.InferenceResponse(
            error=triton.TritonError(message, triton.TritonError.INVALID_ARG)
        )
    frame = rate // FRAMES_PER_SECOND
    frames = np.pad(audio, (0, -len(audio) % frame)).reshape(-1, frame)
    loud = np.sqrt(np.square(frames, dtype=np.float64).mean(axis=1)) > SILENCE
    edges = np.flatnonzero(np.diff(loud, prepend=False, append=False)).reshape(-1, 2)
    segments = (np.minimum(edges * frame, len(audio)) / rate).astype(np.float32)
    sound = audio[np.repeat(loud, frame)[: len(audio)]]
    return triton.InferenceResponse(
        [triton.Tensor("SOUND", sound), triton.Tensor("SEGMENTS", segments)]
    )
