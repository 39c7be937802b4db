"""The parameters that steer a generation, and the tensors that carry them to an engine."""

import math
from dataclasses import dataclass

import numpy as np

from gateway.frontends.openai.body import Body, Unsupported, read_text, refusal
from gateway.frontends.openai.signatures import misfit, shape_for
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import BYTES, DTYPES, FLOATS, Tensor, pack_elements, raw
from gateway.text.engines.engine import Engine, Generation, NoInput, Value

MAX_STOPS = 16
MAX_STOP_LENGTH = 256

# Each with its range.
NUMBERS = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 2),
    "min_p": (0, 1),
}
FIELDS = {*NUMBERS, "top_k", "seed", "min_tokens", "max_tokens", "max_completion_tokens", "stop"}
FIELDS |= {"ignore_eos"}

# OpenAI's fields, and then vLLM's.
UNSUPPORTED: Unsupported = {
    **dict.fromkeys(["n", "best_of"], (1,)),
    **dict.fromkeys(["echo", "logprobs"], (False,)),
    "suffix": ("",),
    "logit_bias": ({},),
    "top_logprobs": (0,),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    **dict.fromkeys(["audio", "moderation", "reasoning_effort", "web_search_options"], ()),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output"], (False,)),
    **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens"], (True,)),
    **dict.fromkeys(["stop_token_ids", "bad_words"], ([],)),
    "length_penalty": (1,),
    "priority": (0,),
}


@dataclass(frozen=True, slots=True)
class Sampling:
    values: dict[str, int | float]  # those that the caller gave, under vLLM's names
    max_tokens: int | None
    max_tokens_field: str
    stops: list[str]

    @classmethod
    def read(cls, body: Body) -> "Sampling":
        given = {name: body.number(name, low, high) for name, (low, high) in NUMBERS.items()}
        given["top_k"] = max(body.integer("top_k", low=-1) or 0, 0) or None  # -1 and 0 are off
        given["min_tokens"] = body.integer("min_tokens", low=0) or None
        given["seed"] = body.integer("seed", -(2**63), 2**63 - 1)
        given["ignore_eos"] = body.flag("ignore_eos") or None
        if given["top_p"] == 0:  # engines refuse it, and it means the likeliest token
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

    def tensors(self, engine: Engine, generation: Generation) -> list[Tensor]:
        model, most = engine.model, generation.max_tokens
        if self.values.get("min_tokens", 0) > most:
            raise refusal("min_tokens", f'is above "max_tokens", which is {most}; lower it')
        try:
            if self.max_tokens and not engine.takes_max_tokens:
                raise NoInput(self.max_tokens_field)
            values = engine.inputs(generation)
        except NoInput as lack:
            problem = f'cannot be honoured: model "{model.name}" has no input for it; leave it out'
            raise refusal(lack.field, problem) from None
        return [
            _tensor(model, spec, values.get(name, ""))
            for name, spec in model.inputs.items()
            if name in values or not spec.optional
        ]


def _read_stops(body: Body) -> list[str]:
    if (given := body.get("stop")) in (None, []):
        return []
    if type(given) is not str:
        given = body.items("stop", MAX_STOPS, "a string or a list of strings")
    stops = [str(read_text(stop, "stop")) for stop in ([given] if type(given) is str else given)]
    if max(map(len, stops)) > MAX_STOP_LENGTH:
        raise body.refusal("stop", f"is longer than {MAX_STOP_LENGTH} characters; shorten it")
    return [stop for stop in stops if stop]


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
