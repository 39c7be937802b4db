import gc

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support import repository as models  # noqa: E402
from tests.support.repository import ModelSource, both  # noqa: E402
from tests.support.servers import Gateway, Triton  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

OPTIONAL = "optional: true"


def pytest_collection_finish():
    """A garbage collection over all tests and their imports stops callers for half a second.

    A gateway holds requests for merging, and counts a model as in use, for about that long.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def triton(tmp_path_factory):
    """For tests that leave Triton as they found it."""
    batching = "max_batch_size: 8 dynamic_batching {}\n"
    sources = {
        "echo": models.ECHO,
        "batch": ModelSource(
            "echo",
            batching
            + both("TEXT", "BYTES", [1], OPTIONAL)
            + both("VECTOR", "FP32", [-1], OPTIONAL)
            + both("GRID", "INT32", [2, 3], OPTIONAL),
        ),
        "reshaped": ModelSource(
            "echo",
            "max_batch_size: 4\n"
            + models.tensor("input", "X", "INT64", [1], "reshape { shape: [] }")
            + models.tensor("output", "X", "INT64", [1], "reshape { shape: [] }"),
        ),
        "file": ModelSource("echo", both("FILE", "UINT8", [-1])),
        "parameters": models.PARAMETERS,
        "puppet": models.puppet(),
        "signs": models.SIGNS,
        "counter": models.counter(),
        "counter_in": models.counter(with_input=True),
        "total": models.total(),
    }
    with Triton(tmp_path_factory.mktemp("triton"), sources) as server:
        yield server


@pytest.fixture(scope="session")
def gateway(triton, tmp_path_factory):
    """With default settings."""
    with Gateway(tmp_path_factory.mktemp("gateway"), triton) as server:
        yield server
