import pytest

from tests.frontends.openai.setting import MODELS, client_of, model_settings
from tests.support.servers import FEW_THREADS, Gateway, Triton


@pytest.fixture(scope="package")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), MODELS, FEW_THREADS) as server:
        yield server


@pytest.fixture(scope="package")
def gateway(triton, tmp_path_factory):
    """It sends no probes, so that the models' journals hold only the tests' requests."""
    folder = tmp_path_factory.mktemp("gateway")
    settings = model_settings(folder)
    models = {name: {"probe": "off", **settings.get(name, {})} for name in MODELS}
    with Gateway(folder, triton, models=models) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="package")
def client(gateway):
    with client_of(gateway) as client:
        yield client


@pytest.fixture
def journal(triton):
    """The lines that a model has written during this test."""
    before = {name: len(triton.control(name).lines()) for name in MODELS}
    return lambda name: triton.control(name).lines()[before[name] :]
