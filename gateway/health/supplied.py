"""The probes that the settings supply: what they send, and whether the answer is right."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from gateway.config.numbers import read_decimal
from gateway.config.settings import Probe, Settings
from gateway.errors import SetupError
from gateway.health import samples
from gateway.tensors import json_body
from gateway.tensors.array_text import decode_value
from gateway.tensors.files import Upload, decode_file
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.named_inputs import decode_inputs
from gateway.tensors.tensor import (
    BYTES,
    FLOATS,
    PROBE_ID,
    Reply,
    Request,
    Tensor,
)


class SuppliedProbe:
    """The user's own inputs and expected outputs. Its files are read when it is built."""

    def __init__(self, model: str, settings: Probe) -> None:
        self.settings = settings
        self._inputs = {name: _load(model, value) for name, value in settings.inputs.items()}
        self._outputs = {name: _load(model, value) for name, value in settings.outputs.items()}

    def request(self, model: Model, repository: str | None) -> Request:
        if not self._inputs:
            # The expected outputs are those of the plain sample, so it is left as it is.
            kind = "warmup" if model.warmup else "zeros"
            request = samples.generated_request(model, kind, repository, one_token=False)
            request.parameters |= self.settings.parameters
            return request
        inputs = {name: _typed(v, model.inputs.get(name)) for name, v in self._inputs.items()}
        tensors, _ = decode_inputs(inputs, model, samples.MAX_VALUES)
        parameters = {**self.settings.parameters, **samples.sequence_of_one(model)}
        return Request(tensors, {}, parameters, PROBE_ID, model.check_inputs(tensors))

    def fault(self, model: Model, reply: Reply | None) -> str | None:
        model.check_outputs(self._outputs)
        outputs = {tensor.name: tensor for tensor in reply.outputs} if reply else {}
        for name, value in self._outputs.items():
            if name not in outputs:
                return f'output "{name}" is missing'
            spec = model.outputs[name]
            if not self._matches(outputs[name], _typed(value, spec), spec):
                return f'output "{name}" is not what models.{model.name}.probe.outputs expects'
        return None

    def _matches(self, found: Tensor, value: Any, spec: TensorSpec) -> bool:
        if type(value) is Upload:
            shape, chunks = decode_file(value.data, spec)
        else:
            shape, chunks = decode_value(value, spec.datatype, f'the expected output "{spec.name}"')
        wanted = Tensor(spec.name, spec.datatype, shape, chunks)
        if wanted.count != found.count or spec.datatype not in FLOATS:
            return bytes(wanted.data()) == bytes(found.data())
        sides = (tensor.array().astype(np.float64).ravel() for tensor in (found, wanted))
        tolerance = self.settings.tolerance
        return np.allclose(next(sides), next(sides), tolerance, tolerance, equal_nan=True)


def supplied_probes(settings: Settings) -> dict[str, SuppliedProbe]:
    return {
        name: SuppliedProbe(name, model.probe)
        for name, model in settings.models.items()
        if isinstance(model.probe, Probe)
    }


def _typed(value: Any, spec: TensorSpec | None) -> Any:
    """The settings keep a number such as `1e-3` or `010` as text, which it is for BYTES."""
    if spec is None or spec.datatype == BYTES:
        return value
    if type(value) is list:
        return [_typed(each, spec) for each in value]
    number = read_decimal(value) if type(value) is str else None
    return value if number is None else json_body.loads(str(number).encode())


def _load(model: str, value: Any) -> Any:
    if isinstance(value, dict) and list(value) == ["file"]:
        try:
            return Upload(Path(str(value["file"])).read_bytes())
        except (OSError, ValueError) as error:
            problem = f"cannot read {value['file']}: {getattr(error, 'strerror', error)}"
            raise SetupError(f"models.{model}.probe: {problem}") from None
    return json_body.loads(json.dumps(value, default=str).encode())
