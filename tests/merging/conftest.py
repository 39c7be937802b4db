import pytest

from tests.merging.calls import SOURCES, settings_for
from tests.support.servers import Gateway, Triton


@pytest.fixture(scope="package")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), SOURCES) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    settings = {"models": settings_for(SOURCES), "forward_headers": ["x-team"]}
    with Gateway(tmp_path_factory.mktemp("gateway"), triton, **settings) as server:
        yield server
