"""Triton's vLLM backend. It takes its parameters as one JSON string."""

import json
import re
from typing import Any

from gateway.tensors.model import Model
from gateway.text.engines.engine import ANY_OBJECT, Engine, Generation, Value

_PARAMETERS = "sampling_parameters"


class Vllm(Engine):
    stream_input = "stream"
    no_echo_input = "exclude_input_in_output"
    one_token = _PARAMETERS, '{"max_tokens": 1}'
    always_sent = frozenset({"text_input", stream_input, no_echo_input, _PARAMETERS})
    too_long = re.compile("longer than the maximum model length|maximum context length is")

    @classmethod
    def fits(cls, model: Model) -> bool:
        return _PARAMETERS in model.inputs

    @property
    def enforces_schemas(self) -> bool:
        return True

    def may_echo(self, stream: bool) -> bool:
        return not stream and super().may_echo(stream)

    def own_inputs(self, generation: Generation) -> dict[str, Value]:
        given: dict[str, Any] = {**generation.sampling, "max_tokens": generation.max_tokens}
        if generation.stops:
            given["stop"] = generation.stops
        if (schema := generation.schema) is not None:
            rule = {"json_object": True} if schema == ANY_OBJECT else {"json": schema}
            given["structured_outputs"] = json.dumps(rule)  # the backend parses this value again
        if generation.keep_special_tokens:
            given |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        return {_PARAMETERS: json.dumps(given)}
