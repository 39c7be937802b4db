import pytest

from tests.support.grpc_calls import GrpcGateway, Port


@pytest.fixture(scope="session")
def grpc_gateway(triton, tmp_path_factory):
    settings = {
        "models": {"batch": {"merge": True}},
        "forward_headers": ["x-team"],
        "log": {"every_request": True},
    }
    with GrpcGateway(tmp_path_factory.mktemp("grpc"), triton, **settings) as server:
        yield server


@pytest.fixture
def ours(grpc_gateway):
    with Port(grpc_gateway) as port:
        yield port


@pytest.fixture
def theirs(triton):
    with Port(triton) as port:
        yield port
