"""A body for POST /infer that a model should accept."""

import base64
import contextlib
import json
import math
from typing import Any

import numpy as np

from gateway.config.settings import Probe
from gateway.errors import GatewayError, SetupError
from gateway.health.probes import SUPPLIED, split_sample
from gateway.health.samples import FILES
from gateway.health.supplied import SuppliedProbe
from gateway.tensors.model import Model, TensorSpec, fits
from gateway.tensors.tensor import FLOATS, Shape

_MAX_VALUES = 2**20


def example(name: str, model: Model, sample: str, probe: Probe | str) -> dict[str, Any] | None:
    """It has the shapes of `sample`, the probe that passes, but not its values. May read files."""
    working = _dims_of(sample, model, probe)
    dims = {spec.name: _dims(spec, working.get(spec.name)) for spec in model.usual_inputs}
    if sum(map(math.prod, dims.values())) > _MAX_VALUES:
        return None
    inputs = {each: _value(model.inputs[each], shape) for each, shape in dims.items()}
    body: dict[str, Any] = {"model": name, "inputs": inputs}
    if model.sequence_slots:
        sequence = "example" if model.string_sequence_ids else 1
        body["parameters"] = {"sequence_id": sequence, "sequence_start": True, "sequence_end": True}
    return body


def _dims_of(sample: str, model: Model, probe: Probe | str) -> dict[str, Shape]:
    kind, shapes = split_sample(sample)
    if shapes:
        return {name: tuple(dims) for name, dims in json.loads(shapes).items()}
    if sample == SUPPLIED and isinstance(probe, Probe):
        with contextlib.suppress(GatewayError, SetupError):  # a file has changed since it passed
            tensors = SuppliedProbe(model.name, probe).request(model, None).inputs
            return {t.name: t.shape[model.inputs[t.name].batched :] for t in tensors}
    return {name: entry.dims for name, entry in model.warmup.items()} if kind == "warmup" else {}


def _dims(spec: TensorSpec, working: Shape | None) -> Shape:
    is_known = working is not None and fits(working, spec.dims) and not _takes_a_picture(spec)
    return working if working and is_known else tuple(map(abs, spec.dims))


def _takes_a_picture(spec: TensorSpec) -> bool:
    """Most often."""
    return (spec.datatype, spec.dims) == ("UINT8", (-1,))


def _value(spec: TensorSpec, dims: Shape) -> object:
    if _takes_a_picture(spec):
        return {"b64": base64.b64encode(FILES["jpeg"]).decode()}
    zero = 0.0 if spec.datatype in FLOATS else 0
    value = {"BYTES": "text", "BOOL": False}.get(spec.datatype, zero)
    return value if spec.dims == (1,) else np.full(dims, value).tolist()
