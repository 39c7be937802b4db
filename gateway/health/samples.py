"""What a probe sends, and whether the answer is right."""

import json
import math
import os
import secrets
from pathlib import Path
from typing import Any

import numpy as np

from gateway.config.settings import MIB, Probe, Settings
from gateway.errors import InvalidRequest, SetupError
from gateway.tensors import json_body
from gateway.tensors.array_text import decode_value
from gateway.tensors.files import Upload, decode_file
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.named_inputs import decode_inputs
from gateway.tensors.tensor import (
    BYTES,
    DTYPES,
    FLOATS,
    Buffer,
    Reply,
    Request,
    Tensor,
    pack_elements,
    raw,
)

_MAX_VALUES = 32 * MIB


class SuppliedProbe:
    """The user's own inputs and expected outputs. Files are read once, at the start."""

    def __init__(self, model: str, settings: Probe) -> None:
        self.settings = settings
        self._inputs = {name: _load(model, value) for name, value in settings.inputs.items()}
        self._outputs = {name: _load(model, value) for name, value in settings.outputs.items()}

    def request(self, model: Model) -> Request:
        tensors, _ = decode_inputs(self._inputs, model, _MAX_VALUES)
        parameters = {**self.settings.parameters, **_sequence_of_one(model)}
        return Request(tensors, {}, parameters, "probe", model.check_inputs(tensors))

    def fault(self, model: Model, reply: Reply | None) -> str | None:
        model.check_outputs(self._outputs)
        outputs = {tensor.name: tensor for tensor in reply.outputs} if reply else {}
        for name, value in self._outputs.items():
            if name not in outputs:
                return f'output "{name}" is missing'
            if not self._matches(outputs[name], value, model.outputs[name]):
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


def _load(model: str, value: Any) -> Any:
    if isinstance(value, dict) and list(value) == ["file"]:
        try:
            return Upload(Path(str(value["file"])).read_bytes())
        except OSError as error:
            problem = f"cannot read {value['file']}: {error.strerror}"
            raise SetupError(f"models.{model}.probe: {problem}") from None
    return json_body.loads(json.dumps(value, default=str).encode())


def generated_request(model: Model, repository: str | None = None) -> Request:
    """One item: the model's warm-up sample if it has one, else zeros."""
    specs = list(model.inputs.values())
    wanted = [s for s in specs if not s.optional or s.name in model.warmup] or specs
    tensors = []
    for spec in wanted:
        sample = model.warmup.get(spec.name)
        dims = sample.dims if sample else tuple(map(abs, spec.dims))
        if math.prod(dims) > _MAX_VALUES:
            raise InvalidRequest(f"{spec.label} is too large to generate")
        file = Path(repository or "", model.name, "warmup", sample.file if sample else "")
        if repository and os.path.isfile(file) and os.access(file, os.R_OK):
            data: Buffer = file.read_bytes()
        else:
            # Vary a cached model's input, or the response cache would answer while it hangs.
            data = _fill(spec, math.prod(dims), model.cached or bool(sample and sample.random))
        tensors.append(Tensor(spec.name, spec.datatype, (1,) * spec.batched + dims, [data]))
    return Request(tensors, parameters=_sequence_of_one(model), id="probe")


def _fill(spec: TensorSpec, count: int, random: bool) -> Buffer:
    if spec.datatype == BYTES:
        return pack_elements([b"%d" % (secrets.randbelow(10**9) if random else 0)] * count)
    if random and spec.datatype in FLOATS:  # a random integer may be an index out of range
        return raw(np.random.default_rng().random(count).astype(DTYPES[spec.datatype]))
    return bytes(count * DTYPES[spec.datatype].itemsize)


def _sequence_of_one(model: Model) -> dict[str, Any]:
    if not model.sequence_slots:
        return {}
    # The id is far above those that callers count up to, and fits a 32-bit control input.
    number = 2**30 + secrets.randbelow(2**30)
    sequence = f"probe-{number}" if model.string_sequence_ids else number
    return {"sequence_id": sequence, "sequence_start": True, "sequence_end": True}
