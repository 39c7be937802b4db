"""Spells a text in the radio alphabet, one response a letter, at the pace of speech."""

import threading
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

ALPHABET = (
    "Alfa Bravo Charlie Delta Echo Foxtrot Golf Hotel India Juliett Kilo Lima Mike November "
    "Oscar Papa Quebec Romeo Sierra Tango Uniform Victor Whiskey Xray Yankee Zulu"
)
WORDS = {word[0]: word for word in ALPHABET.split()}
PAUSE = 0.2


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            text = triton.get_input_tensor_by_name(request, "TEXT").as_numpy()[0]
            arguments = (text.decode(errors="replace"), request.get_response_sender())
            threading.Thread(target=spell, args=arguments, daemon=True).start()


def spell(text: str, sender: Any) -> None:
    for position, letter in enumerate("".join(text.upper().split())):
        time.sleep(PAUSE if position else 0)
        if sender.is_cancelled():
            break
        word = np.array([WORDS.get(letter, letter).encode()], object)
        sender.send(triton.InferenceResponse([triton.Tensor("WORD", word)]))
    sender.send(flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
