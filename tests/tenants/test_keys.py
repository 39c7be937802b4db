import pytest

from gateway.config.settings import Auth, Settings
from tests.tenants.teams import tenant_of


@pytest.fixture
def allows(tmp_path):
    path = tmp_path / "keys.txt"
    settings = Settings(auth=Auth(api_keys_file=path))

    def check(content, header):
        path.unlink(missing_ok=True) if content is None else path.write_bytes(content)
        return bool(tenant_of(settings, header))

    return check


@pytest.mark.parametrize("header", [b"Bearer one", b"bearer  two ", b"BEARER one"])
def test_a_file_as_people_save_it(allows, header):
    assert allows(b"\xef\xbb\xbfone \r\n\r\n# a note\r\n two", header)


@pytest.mark.parametrize(
    "header", [b"", b"Bearer", b"Bearer ", b"one", b"Basic one", b"Bearer # a"]
)
def test_what_is_no_key(allows, header):
    assert not allows(b"one\n\n# a\n", header)


@pytest.mark.parametrize("content", [None, b"", b"\n", "one".encode("utf-16")])
def test_a_file_that_goes_bad_admits_nobody(allows, content):
    assert allows(b"one", b"Bearer one")
    assert not allows(content, b"Bearer one")
    assert not allows(content, b"Bearer ")
