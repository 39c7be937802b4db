"""A probe for the user to paste into the config file, where the gateway invents none."""

import json
import math

import numpy as np

from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import FLOATS

_MOST_VALUES = 256  # a larger tensor is better kept in a file


def probe_to_paste(model: Model) -> str:
    lines = [f"  {json.dumps(model.name)}:", "    probe:", "      inputs:"]
    lines += [f"        {json.dumps(spec.name)}: {_value(spec)}" for spec in model.usual_inputs]
    return "\n".join(
        ["put valid values into this, and add it to the config file", "models:", *lines]
    )


def _value(spec: TensorSpec) -> str:
    dims, note = list(map(abs, spec.dims)), f"  # {spec.datatype} {list(spec.dims)}"
    if (spec.datatype, spec.dims) == ("UINT8", (-1,)):
        return "{file: sample.jpg}" + note
    if math.prod(dims) > _MOST_VALUES:
        return json.dumps({"file": f"{spec.name}.npy"}) + note
    one = {"BYTES": "text", "BOOL": True}.get(spec.datatype, 1.0 if spec.datatype in FLOATS else 1)
    return json.dumps(np.full(dims, one).tolist()) + note
