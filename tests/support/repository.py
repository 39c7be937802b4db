"""Real models for the tests, each as the file of its code and the text of its config."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from gateway.tensors.tensor import DTYPES

DATATYPES = [*DTYPES, "BYTES"]


@dataclass(frozen=True)
class ModelSource:
    code: str | None  # a file in models/, without .py; None for an ensemble
    config: str
    instances: int = 1
    kind: str = "KIND_CPU"


def tensor(side, name, datatype, dims, more=""):
    kind = "STRING" if datatype == "BYTES" else datatype
    return f'{side} {{ name: "{name}" data_type: TYPE_{kind} dims: {dims} {more} }}\n'


def both(name, datatype, dims, more=""):
    return tensor("input", name, datatype, dims, more) + tensor("output", name, datatype, dims)


def puppet(more="", instances=1):
    tensors = tensor("input", "X", "FP32", [-1]) + tensor("output", "Y", "FP32", [-1])
    return ModelSource("puppet", tensors + tensor("output", "PID", "INT32", [1]) + more, instances)


def counter(with_input=False):
    config = tensor("output", "N", "INT32", [1]) + tensor("output", "TAG", "BYTES", [1])
    config += tensor("input", "COUNT", "INT32", [1]) if with_input else ""
    return ModelSource("counter", config + "model_transaction_policy { decoupled: true }")


def total(slots=64):
    config = tensor("input", "X", "INT32", [1]) + tensor("output", "TOTAL", "INT32", [1])
    config += tensor("output", "PID", "INT32", [1])
    config += f"""max_batch_size: 8
        sequence_batching {{
          max_sequence_idle_microseconds: 60000000 oldest {{ max_candidate_sequences: {slots} }}
        }}"""
    return ModelSource("total", config)


def witness(config, instances=1):
    return ModelSource("witness", config + tensor("output", "SEEN", "BYTES", [1]), instances)


def ensemble(config, *steps):
    """Each step is a model's name, its input map and its output map, and may end in a version."""

    def step(model, inputs, outputs, version=-1):
        maps = [
            f'{side}_map {{ key: "{key}" value: "{value}" }}'
            for side, names in (("input", inputs), ("output", outputs))
            for key, value in names.items()
        ]
        return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}\n'

    scheduling = "".join(step(*each) for each in steps)
    return ModelSource(None, f"{config} ensemble_scheduling {{ {scheduling} }}")


# One optional input of each datatype, named after it.
ECHO = ModelSource("echo", "".join(both(t, t, [-1, -1], "optional: true") for t in DATATYPES))
PARAMETERS = ModelSource("echo", tensor("output", "PARAMETERS", "BYTES", [1]))
SIGNS = ModelSource(
    "signs",
    tensor("input", "X", "FP32", [-1])
    + tensor("output", "ABOVE", "FP32", [-1])
    + tensor("output", "REST", "FP32", [-1]),
)


def parameters(**values):
    return "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
        for key, value in values.items()
    )


def write_model(repository, name, source, version=1):
    folder = Path(repository, name, str(version))
    folder.mkdir(parents=True, exist_ok=True)
    Path(repository).parent.joinpath("control", name).mkdir(parents=True, exist_ok=True)
    head = 'platform: "ensemble"\n'
    if source.code:
        shutil.copy(Path(__file__).parent / f"models/{source.code}.py", folder / "model.py")
        group = f"kind: {source.kind} count: {source.instances}"
        head = f'backend: "python" instance_group {{ {group} }}\n'
    (folder.parent / "config.pbtxt").write_text(head + source.config)


def write_repository(folder, models):
    repository = Path(folder, "models")
    repository.mkdir(parents=True, exist_ok=True)
    for name, source in models.items():
        write_model(repository, name, source)
    return repository


class Control:
    """The files through which a test steers a model, and sees what it did."""

    def __init__(self, repository, model):
        self.folder = Path(repository).parent / "control" / model

    def set(self, flag):
        (self.folder / flag).touch()

    def clear(self, flag):
        (self.folder / flag).unlink(missing_ok=True)

    def lines(self, name="journal"):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def pids(self):
        return [int(path.name[4:]) for path in self.folder.glob("pid-*")]
