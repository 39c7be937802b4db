"""The parameters that steer a generation, and each backend's own inputs for them."""

import math
from dataclasses import dataclass

import numpy as np
import orjson

from gateway.frontends.openai.body import Body, read_text, refusal
from gateway.frontends.openai.signatures import misfit, shape_for
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import BYTES, DTYPES, FLOATS, Tensor, pack_elements, raw

MAX_STOPS = 16
MAX_STOP_LENGTH = 256

# Each with its range, and the value that changes nothing.
NUMBERS = {
    "temperature": (0, 2, 1),
    "top_p": (0, 1, 1),
    "presence_penalty": (-2, 2, 0),
    "frequency_penalty": (-2, 2, 0),
    "repetition_penalty": (0.01, 2, 1),
    "min_p": (0, 1, 0),
}
FIELDS = {*NUMBERS, "top_k", "seed", "min_tokens", "max_tokens", "max_completion_tokens", "stop"}

_VLLM_PARAMETERS = "sampling_parameters"
_OLDER_NAMES = {"seed": "random_seed", "min_tokens": "min_length"}  # of TensorRT-LLM's inputs
_REPORTS = ("finish_reason", "num_input_tokens", "num_output_tokens")

Value = bool | int | float | str | list[str]


@dataclass(frozen=True, slots=True)
class Sampling:
    values: dict[str, int | float]  # those that the caller gave, under vLLM's names
    max_tokens: int | None
    max_tokens_field: str
    stops: list[str]

    @classmethod
    def read(cls, body: Body) -> "Sampling":
        given = {name: body.number(name, low, high) for name, (low, high, _) in NUMBERS.items()}
        given["top_k"] = max(body.integer("top_k", low=-1) or 0, 0) or None  # -1 and 0 are off
        given["min_tokens"] = body.integer("min_tokens", low=0) or None
        given["seed"] = body.integer("seed", -(2**63), 2**63 - 1)
        if given["top_p"] == 0:  # both backends refuse it, and it means the likeliest token
            given["top_p"], given["temperature"] = None, 0.0
        older, newer = body.integer("max_tokens"), body.integer("max_completion_tokens")
        if older and newer and older != newer:
            raise body.refusal("max_tokens", 'differs from "max_completion_tokens"; keep one')
        values = {name: value for name, value in given.items() if value is not None}
        field = "max_completion_tokens" if newer else "max_tokens"
        stops = _read_stops(body)
        if stops and given["min_tokens"]:  # the gateway cannot tell at which token it finds one
            raise body.refusal("min_tokens", 'cannot be honoured together with "stop"; keep one')
        return cls(values, newer or older, field, stops)


def _read_stops(body: Body) -> list[str]:
    if (given := body.get("stop")) in (None, []):
        return []
    if type(given) is not str:
        given = body.items("stop", MAX_STOPS, "a string or a list of strings")
    stops = [str(read_text(stop, "stop")) for stop in ([given] if type(given) is str else given)]
    if max(map(len, stops)) > MAX_STOP_LENGTH:
        raise body.refusal("stop", f"is longer than {MAX_STOP_LENGTH} characters; shorten it")
    return [stop for stop in stops if stop]


def is_vllm(model: Model) -> bool:
    return _VLLM_PARAMETERS in model.inputs


def takes_max_tokens(model: Model) -> bool:
    return is_vllm(model) or "max_tokens" in model.inputs


def outputs_of(model: Model) -> list[str]:
    return [name for name in ("text_output", *_REPORTS) if name in model.outputs]


def inputs_of(
    model: Model, prompt: str, sampling: Sampling, max_tokens: int, stream: bool
) -> list[Tensor]:
    if sampling.max_tokens and not takes_max_tokens(model):
        raise _no_input(model, sampling.max_tokens_field)
    if sampling.values.get("min_tokens", 0) > max_tokens:
        raise refusal("min_tokens", f'is above "max_tokens", which is {max_tokens}; lower it')
    values: dict[str, Value] = {"text_input": prompt, "stream": stream, "max_tokens": max_tokens}
    values |= dict.fromkeys(["exclude_input_in_output", *(f"return_{x}" for x in _REPORTS)], True)
    if is_vllm(model):
        stop = {"stop": sampling.stops} if sampling.stops else {}
        parameters = {**sampling.values, "max_tokens": max_tokens, **stop}
        values[_VLLM_PARAMETERS] = orjson.dumps(parameters).decode()
    else:
        values |= _separate_inputs(model, sampling)
    # Older TensorRT-LLM ensembles require their lists of words.
    return [
        _tensor(model, spec, values.get(name, ""))
        for name, spec in model.inputs.items()
        if name in values or not spec.optional
    ]


def _separate_inputs(model: Model, sampling: Sampling) -> dict[str, Value]:
    """As TensorRT-LLM takes them."""
    values: dict[str, Value] = {}
    for name, value in sampling.values.items():
        own = name if name in model.inputs else _OLDER_NAMES.get(name, "")
        if own in model.inputs:
            is_unsigned = name == "seed" and model.inputs[own].datatype == "UINT64"
            values[own] = value % 2**64 if is_unsigned else value
        elif name not in NUMBERS or value != NUMBERS[name][2]:
            raise _no_input(model, name)
    # It takes the likeliest token unless top_k or top_p is set, whatever the temperature.
    if values.get("temperature") == 0:
        values["top_k"] = 1
    elif "temperature" in values and "top_k" not in values:
        values.setdefault("top_p", 1.0)
    if sampling.stops and -1 in getattr(model.inputs.get("stop_words"), "dims", ()):
        values["stop_words"] = sampling.stops
    return values


def _no_input(model: Model, name: str) -> Exception:
    return refusal(
        name, f'cannot be honoured: model "{model.name}" has no input for it; leave it out'
    )


def _tensor(model: Model, spec: TensorSpec, value: Value) -> Tensor:
    shape = shape_for(spec, 1)
    if math.prod(shape) != 1 or isinstance(value, str | list) != (spec.datatype == BYTES):
        why = f"{spec.label} is {spec.datatype} {list(spec.shape)}, unlike vLLM's or TensorRT-LLM's"
        raise misfit(model, "this request", why)
    if isinstance(value, str):
        return Tensor(spec.name, BYTES, shape, [pack_elements([value.encode()])])
    if isinstance(value, list):
        shape = (*shape[:-1], len(value))
        return Tensor(spec.name, BYTES, shape, [pack_elements(map(str.encode, value))])
    with np.errstate(all="ignore"):
        array = np.array([value]).astype(DTYPES[spec.datatype])
    if array[0].item() != value and not (spec.datatype in FLOATS and isinstance(value, float)):
        raise refusal(spec.name, f"is {value}, which does not fit the model's {spec.datatype}")
    return Tensor(spec.name, spec.datatype, shape, [raw(array)])
