"""What the page needs to try a model: its signature, and a request that its probe has passed."""

import asyncio
import base64
import math
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from gateway.config.settings import Probe
from gateway.errors import GatewayError, SetupError
from gateway.frontends.directory import Directory
from gateway.health import samples
from gateway.health.probes import SUPPLIED
from gateway.health.state import State
from gateway.health.supplied import SuppliedProbe
from gateway.runtime.setup import SUPERVISOR
from gateway.tensors.files import takes_file
from gateway.tensors.json_reply import parameters_json, tensor_json
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import BYTES, DTYPES, Request, Tensor
from gateway.triton.restrictions import SIGNATURE, Protocol

_MAX_VALUES = 500_000  # more would make the browser's editor unusable
_MAX_FILE_VALUES = 2**24
_MAX_FORM_VALUES = 10_000  # beside a file, an input is one argument of curl, of up to 128 KiB
_FIRST_PROBE_TAKES = 3.0


async def describe(directory: Directory, name: str) -> dict[str, Any]:
    directory.access.require(*SIGNATURE)
    model = directory.as_shown(await directory.find(name))
    sees_config = directory.access.allows(Protocol.CONFIG)
    monitor = directory.worker.health
    health = monitor.snapshot.best(model.name, model.version)
    if not health or health.state == State.ABSENT:  # it has just been loaded
        await monitor.probe_now(model.name, _FIRST_PROBE_TAKES)
        health = monitor.snapshot.best(model.name, model.version)
    passed = health.probes.sample if health and sees_config else ""
    probe = directory.settings.for_model(model.name).probe
    # The operator's own inputs and warm-up files are not for every tenant to read.
    trusted = directory.for_reports().tenant.sees_errors
    supplied = probe if trusted and passed == SUPPLIED and isinstance(probe, Probe) else None
    sample = passed if passed and passed != SUPPLIED else _likely_sample(model)
    repository = directory.worker.link.board.get(SUPERVISOR).repository if trusted else None
    if as_files := _for_files(model):
        sample, supplied = "zeros", None
    rest = replace(model, inputs={n: s for n, s in model.inputs.items() if n not in as_files})
    body = await asyncio.to_thread(_body, name, rest, sample, supplied, repository, bool(as_files))
    return {
        "name": name,
        "inputs": [
            {
                **spec.describe(),
                "optional": spec.optional if sees_config else None,
                "takes_file": _takes_file(spec),
            }
            for spec in model.inputs.values()
        ],
        "outputs": [spec.describe() for spec in model.outputs.values()],
        "max_batch_size": model.max_batch if sees_config else None,
        "decoupled": model.decoupled if sees_config else None,
        "example": body,
        # The page makes a .npy file of zeros for each of these.
        "zeros": [
            {"name": name, "dtype": np.dtype(DTYPES[s.datatype]).str, "shape": [*map(abs, s.dims)]}
            for name, s in as_files.items()
        ],
        "verified": bool(body and (supplied or sample == passed)),
    }


def _for_files(model: Model) -> dict[str, TensorSpec]:
    """The large inputs, if all together are too large to edit."""
    sizes = {spec.name: abs(math.prod(spec.dims)) for spec in model.usual_inputs}
    return {
        spec.name: spec
        for spec in (model.usual_inputs if sum(sizes.values()) > _MAX_VALUES else ())
        if _MAX_FORM_VALUES < sizes[spec.name] <= _MAX_FILE_VALUES
        and spec.datatype not in (BYTES, "BF16")  # .npy has neither
    }


def _takes_file(spec: TensorSpec) -> bool:
    return spec.datatype == BYTES or takes_file(spec)


def _likely_sample(model: Model) -> str:
    is_picture = any(takes_file(spec) and spec.datatype != BYTES for spec in model.usual_inputs)
    return "jpeg" if is_picture else "zeros"


def _body(
    name: str,
    model: Model,
    sample: str,
    supplied: Probe | None,
    repository: str | None,
    in_form: bool,
) -> str | None:
    """As text, since JavaScript would round its large integers. None if it would be too long."""
    if sum(abs(math.prod(spec.dims)) for spec in model.usual_inputs) > _MAX_VALUES:
        return None
    try:
        request: Request = (
            SuppliedProbe(model.name, supplied).request(model, repository)
            if supplied
            else samples.generated_request(model, sample, repository)
        )
    except (GatewayError, SetupError):  # the model or a probe's file has changed since it passed
        return None
    if sum(tensor.size for tensor in request.inputs) > 8 * _MAX_VALUES:
        return None
    inputs = {
        t.name: _value(t, model.inputs[t.name], request.rows, in_form) for t in request.inputs
    }
    body: dict[str, Any] = {"model": name, "inputs": inputs}
    if request.parameters:
        body["parameters"] = parameters_json(request.parameters)
    return orjson.dumps(body).decode()


def _value(tensor: Tensor, spec: TensorSpec, rows: int, in_form: bool) -> object:
    """One item has no batch axis, so that a file can take the place of any input."""
    shape = tensor.shape[spec.batched and rows <= 1 :]
    if takes_file(spec) and spec.datatype != BYTES and len(shape) == 1 and tensor.count > 16:
        return {"b64": base64.b64encode(tensor.data()).decode()}
    is_text = in_form and spec.datatype == BYTES  # a form holds no list of strings
    return tensor_json(tensor, () if shape == (1,) and (is_text or spec.dims == (1,)) else shape)
