"""What the gateway knows about one version of a model, and the checks that follow from it."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from gateway.errors import InvalidRequest, nearest, quoted
from gateway.tensors.tensor import BYTES, Parameters, Request, Shape, Tensor


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    datatype: str
    dims: Shape  # without the batch axis; -1 is any length
    batched: bool = False
    optional: bool = False
    padded: bool = False  # in one of TensorRT's layouts, which may take more bytes than its shape
    shape: Shape = field(init=False)
    label: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", (-1, *self.dims) if self.batched else self.dims)
        object.__setattr__(self, "label", f'input "{self.name}"')

    def describe(self) -> dict[str, object]:
        return {"name": self.name, "datatype": self.datatype, "shape": self.shape}


@dataclass(frozen=True, slots=True)
class WarmupInput:
    dims: Shape
    random: bool = False
    file: str = ""


@dataclass(frozen=True, slots=True)
class Timing:
    """The mean seconds that a model's recent requests spent in Triton."""

    queue: float
    execution: float
    total: float = 0.0  # the sum of both, over all of those requests


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    version: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    max_batch: int = 0
    instances: int = 1
    capacity: int = 1  # the batch items that all instances together run at once
    mixes_requests: bool = False  # one batch may hold several callers' requests
    batch_delay: float = 0.0  # how long Triton may hold a request to fill a batch
    preferred_batch: int = 0  # the largest that its config names
    decoupled: bool = False
    backend: str = ""  # empty for an ensemble
    sequence_slots: int = 0  # 0 for a stateless model
    sequence_idle: float = 0.0
    string_sequence_ids: bool = False
    short_sequence_ids: bool = False  # the model reads them as 32 bits
    iterative: bool = False  # Triton makes a sequence of a request that names none
    cached: bool = False
    default_priority: int = 0  # in Triton's queue, where 1 is the highest
    lowest_priority: int = 0  # 0 if it has no levels
    # Why it may answer differently when requests are joined. Empty if Triton itself joins them.
    sees_requests_apart: str = "its backend is not known"
    counts_requests: bool = False  # Triton tells it where each request's rows begin or end
    stop_input: str = ""  # a BOOL that cancels the request with the same id, as in TensorRT-LLM
    may_use_gpu: bool = False
    python: bool = False  # its backend, which counts an error response as a success
    queue_refuses: bool = False  # its queue in Triton has a size or a timeout
    steps: tuple[str, ...] = ()  # the keys of an ensemble's steps, at every depth
    hidden_steps: bool = False  # Triton does not show a step whose name is in two repositories
    nested: bool = False  # an ensemble that has another as a step
    stateless_outputs: frozenset[str] = frozenset()  # of an ensemble: no stateful step feeds them
    warmup: dict[str, WarmupInput] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict, repr=False)  # may hold secrets
    key: str = field(init=False)  # Triton runs each version by itself, so most state is kept by key
    acts_on_ids: bool = field(init=False)  # a later request may stop or steer one with its id
    names: list[str] = field(init=False)  # its own, and those of its steps

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", model_key(self.name, self.version))
        object.__setattr__(self, "acts_on_ids", self.decoupled or bool(self.stop_input))
        names = [self.name, *(step.rpartition("/")[0] for step in self.steps)]
        object.__setattr__(self, "names", names)

    @property
    def signature(self) -> object:
        """All of the config that decides whether a request is valid, and how it is decoded."""
        return self.inputs, self.outputs, self.max_batch, self.decoupled, bool(self.sequence_slots)

    def as_version(self, version: str) -> "Model":
        """For a request that was decoded for this version, and goes to another."""
        return self if version == self.version else replace(self, version=version)

    @property
    def usual_inputs(self) -> list[TensorSpec]:
        """The required inputs, or all inputs if every one is optional."""
        specs = list(self.inputs.values())
        return [spec for spec in specs if not spec.optional] or specs

    def input(self, name: str) -> TensorSpec:
        return self.inputs.get(name) or self._unknown("input", name, self.inputs)

    def check_outputs(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.outputs:
                self._unknown("output", name, self.outputs)

    def check_classification(self, outputs: dict[str, Parameters]) -> None:
        """Triton 2.51 divides by the size of an element, which is 0 for BYTES, and dies."""
        for name, parameters in outputs.items():
            if "classification" in parameters and self.outputs[name].datatype == BYTES:
                raise InvalidRequest(
                    f'output "{name}" is BYTES, and only numbers can be ranked; '
                    'leave "classification" out'
                )

    def needs_sequence(self, request: Request) -> bool:
        """For a stateful model. An ensemble runs only the steps that the wanted outputs need."""
        stateless = request.outputs and self.stateless_outputs.issuperset(request.outputs)
        return bool(request.parameters.get("sequence_id")) or not (self.iterative or stateless)

    def check_nested_sequence(self, request: Request) -> None:
        """Triton reads the inner ensemble's string id as a pointer, and dies."""
        if type(request.parameters.get("sequence_id")) is str:
            raise InvalidRequest(
                f'model "{self.name}" has an ensemble as a step, and Triton cannot pass a string '
                "sequence_id through that; use a whole number"
            )

    def _unknown(self, kind: str, name: str, known: Collection[str]) -> TensorSpec:
        raise InvalidRequest(
            f'model "{self.name}" has no {kind} {quoted(name)}; {nearest(name, known)}'
        )

    def check_inputs(self, tensors: list[Tensor]) -> int:
        """Returns the length of the batch axis."""
        given: set[str] = set()
        rows: dict[str, int] = {}
        size = 1
        for tensor in tensors:
            if tensor.name in given:
                raise InvalidRequest(f'input "{tensor.name}" is given twice; keep one')
            given.add(tensor.name)
            if self.inputs[tensor.name].batched:
                size = rows[tensor.name] = tensor.shape[0]
        for spec in self.inputs.values():
            if spec.name not in given and not spec.optional:
                raise InvalidRequest(
                    f"{spec.label} is missing; add it, as {spec.datatype} {list(spec.shape)}"
                )
        if len(rows) > 1 and len(set(rows.values())) > 1:
            found = ", ".join(f'"{name}" has {count}' for name, count in rows.items())
            raise InvalidRequest(f"every input needs the same batch size, but {found}")
        if not size:
            raise InvalidRequest(f'input "{next(iter(rows))}" is an empty batch; send an item')
        return size


def model_key(name: str, version: str) -> str:
    return f"{name}/{version}"


def fits(shape: Shape, pattern: Shape) -> bool:
    if len(shape) != len(pattern):
        return False
    for axis, wanted in enumerate(pattern):  # noqa: SIM110 (a generator is slower)
        if wanted != -1 and wanted != shape[axis]:
            return False
    return True


def wrong_shape(spec: TensorSpec, shape: Shape, more: str = "") -> InvalidRequest:
    return InvalidRequest(
        f"{spec.label}: unexpected shape {list(shape)}; the model takes {list(spec.shape)}{more}"
        + (", where -1 is any length" if -1 in spec.shape else "")
    )


def check_empty_shape(spec: TensorSpec, shape: Shape) -> None:
    """Refuses a shape such as [1000000000, 0].

    An empty tensor has no data, so the body's size does not limit its other axes. Models and the
    JSON encoder still loop over them.
    """
    if 0 in shape and (
        math.prod(shape[: shape.index(0)]) > 2**16 or math.prod(filter(None, shape)) > 2**26
    ):
        raise InvalidRequest(
            f"{spec.label}: the shape {list(shape)} is empty but declares very large lengths; "
            "make them smaller"
        )
