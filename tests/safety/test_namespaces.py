"""Under --model-namespacing, Triton hides the config of a step whose name is not unique."""

import pytest

from tests.support import repository as models
from tests.support.repository import ensemble, tensor, write_repository
from tests.support.servers import FEW_THREADS, Gateway, Triton

pytestmark = pytest.mark.slow

AROUND = ensemble(
    "max_batch_size: 8\n"
    + tensor("input", "X", "INT32", [1])
    + tensor("output", "SUM", "INT32", [1]),
    ("total", {"X": "X"}, {"TOTAL": "SUM"}),
)


def test_a_sequence_through_a_hidden_step_stays_on_its_replica(tmp_path):
    other = write_repository(tmp_path / "other", {"total": models.total()})
    flags = f"--model-repository={other}", "--model-namespacing=true", FEW_THREADS
    sources = {"total": models.total(), "around": AROUND}
    first, second = (Triton(tmp_path / name, sources, *flags) for name in "ab")
    with first, second, Gateway(tmp_path, first, second) as gateway:
        for sequence in range(1, 5):
            for step in range(1, 6):
                flags = {"sequence_id": sequence, "sequence_start": step == 1}
                reply = gateway.infer("around", {"X": 1}, parameters=flags).json()
                assert reply.get("outputs") == {"SUM": [step]}, reply
