"""Both of TensorRT-LLM's models take one input for each parameter, and sample alike."""

import secrets
from collections.abc import Callable

from gateway.tensors.model import Model
from gateway.text.engines.engine import Generation, NoInput, Value

_CHANGES_NOTHING = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "min_p": 0}
_CHANGES_NOTHING |= {"presence_penalty": 0, "frequency_penalty": 0}


def sampling_inputs(
    model: Model, generation: Generation, input_for: Callable[[str], str]
) -> dict[str, Value]:
    for name, value in generation.sampling.items():
        if input_for(name) not in model.inputs and value != _CHANGES_NOTHING.get(name):
            raise NoInput(name)
    # With no seed, it would give the same "random" answer each time.
    values = {"temperature": 1.0, "seed": secrets.randbits(31), **generation.sampling}
    # It takes the likeliest token unless top_k or top_p is set, whatever the temperature.
    if values["temperature"] == 0:
        values["top_k"] = 1
    elif "top_k" not in values:
        values.setdefault("top_p", 1.0)
    if getattr(model.inputs.get(input_for("seed")), "datatype", "") == "UINT64":
        values["seed"] %= 2**64
    inputs: dict[str, Value] = {input_for(name): value for name, value in values.items()}
    inputs[input_for("max_tokens")] = generation.max_tokens
    return inputs
