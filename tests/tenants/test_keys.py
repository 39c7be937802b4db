import pytest

from gateway.tenants.keys import ApiKeys


@pytest.fixture
def door(tmp_path):
    path, now = tmp_path / "keys.txt", iter(range(0, 10_000, 5))
    keys = ApiKeys(path, lambda: next(now))

    def allows(content, header):
        path.unlink(missing_ok=True) if content is None else path.write_bytes(content)
        return keys.allow(header)

    return allows


@pytest.mark.parametrize("header", [b"Bearer one", b"bearer  two ", b"BEARER one"])
def test_a_file_as_people_save_it(door, header):
    assert door(b"\xef\xbb\xbfone \r\n\r\n# a note\r\n two", header)


@pytest.mark.parametrize(
    "header", [b"", b"Bearer", b"Bearer ", b"one", b"Basic one", b"Bearer # a"]
)
def test_what_is_no_key(door, header):
    assert not door(b"one\n\n# a\n", header)


@pytest.mark.parametrize("content", [None, b"", b"\n", "one".encode("utf-16")])
def test_a_file_that_goes_bad_shuts_the_door(door, content):
    assert door(b"one", b"Bearer one")
    assert not door(content, b"Bearer one")
    assert not door(content, b"Bearer ")
