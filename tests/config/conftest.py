import os

import pytest

from tests.support.settings import load_settings


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GATEWAY_")]:
        monkeypatch.delenv(name)

    def load(text="", flags=None, **variables):
        path = tmp_path / "gateway.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        for name, value in {"CONFIG": str(path), **variables}.items():
            monkeypatch.setenv(f"GATEWAY_{name}", value)
        return load_settings(flags)

    return load
