import pytest

pytest.register_assert_rewrite(
    *(f"tests.compatibility.{n}" for n in ("checks", "record", "incidents"))
)

from tests.compatibility import incidents  # noqa: E402
from tests.support import repository as models  # noqa: E402
from tests.support.servers import Triton  # noqa: E402


@pytest.fixture(scope="session")
def triton(tmp_path_factory):
    sources = {
        "puppet": models.puppet(),
        "signs": models.SIGNS,
        "text": models.ModelSource(
            "echo", "max_batch_size: 2 " + models.both("TEXT", "BYTES", [1])
        ),
        "parameters": models.PARAMETERS,
        "counter": models.counter(),
        "total": models.total(),
    }
    forward = "--grpc-header-forward-pattern=traceparent|tracestate|x-request-id"
    with Triton(tmp_path_factory.mktemp("triton"), sources, forward) as server:
        yield server


@pytest.fixture(scope="session")
def aftermath(triton, tmp_path_factory):
    return incidents.run(triton, tmp_path_factory.mktemp("incidents"))
