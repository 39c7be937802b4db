"""The store's contract. It is the same for a folder and for Redis."""

import asyncio
import json
import time

import pytest

from gateway.doctor.report import Result
from gateway.doctor.store import examine_store
from gateway.errors import SetupError
from gateway.runtime.board import Board
from gateway.server.preflight import check_files
from gateway.store.backend import StoreAway
from gateway.store.documents import MAX_BYTES, STORE_PROBLEM, open_store
from tests.support.settings import load_settings
from tests.support.stores import PASSWORD, new_store


@pytest.fixture
def place(tmp_path):
    with new_store(tmp_path) as found:
        yield found


@pytest.fixture
async def connect(place):
    stores = []

    def connect(board=None):
        stores.append(
            open_store(load_settings({"store": place.setting})[0].store, board or Board())
        )
        return stores[-1]

    yield connect
    for store in stores:
        await store.aclose()


def count(document, _):
    return {"count": document.get("count", 0) + 1}


async def test_what_one_gateway_writes_another_reads(connect):
    value = {"n": 2**63, "x": 0.1, "text": "größe \ud800 \0", "none": None}
    assert await connect().read("a") == {}
    assert await connect().update("a", lambda *_: value) == value
    assert await connect().read("a") == value
    assert await connect().read("b") == {}
    clock = await connect().update("b", lambda _, now: {"now": now})
    assert clock["now"] == pytest.approx(time.time(), abs=30)


async def test_no_change_is_lost_among_many(connect):
    async def add_ten(store):
        for _ in range(10):
            await store.update("a", count, durable=False)

    await asyncio.gather(*(add_ten(connect()) for _ in range(6)))
    assert await connect().read("a") == {"count": 60}


async def test_it_says_that_it_is_away_and_comes_back(connect, place, caplog):
    store = connect(board := Board())
    await store.update("a", count)
    with place.away():
        for call in (store.read("a"), store.update("a", count)):
            with pytest.raises(StoreAway):
                await call
    assert board.get(STORE_PROBLEM)
    assert await store.read("a") == {"count": 1}
    assert not board.get(STORE_PROBLEM)
    assert caplog.text.count("the store is away") == 1 and PASSWORD not in caplog.text


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b'{"format": 2, "data": {}}', "upgrade the gateway"),
        (b'{"format": 1, "data": {"cou', "is damaged"),
        (b'{"format": 1, "data": []}', "is damaged"),
        (b'{"format": 0, "data": {}}', "is damaged"),
        (b"\xff\xfe\xfd", "is damaged"),
        (b"[" * 100_000, "is damaged"),
    ],
    ids=range(6),
)
async def test_what_it_cannot_read_it_does_not_overwrite(connect, place, data, said):
    place.put("a", data)
    store = connect()
    for call in (store.read("a"), store.update("a", count)):
        with pytest.raises(StoreAway, match=said):
            await call
    assert place.get("a") == data
    assert await store.update("b", count) == {"count": 1}


async def test_a_document_that_is_not_durable_begins_anew_if_damaged(connect, place):
    place.put("a", b"\0\0\0")
    await connect().update("a", count, durable=False)
    assert json.loads(place.get("a")) == {"format": 1, "data": {"count": 1}}


async def test_a_document_has_a_limit(connect):
    with pytest.raises(StoreAway, match="16 MiB"):
        await connect().update("a", lambda *_: {"x": "x" * MAX_BYTES})


async def test_a_gateway_keeps_its_id_through_a_takeover(connect):
    assert connect(board := Board()).me == connect(board).me != connect().me


async def test_doctor_finds_what_is_wrong_and_makes_nothing(place, tmp_path):
    async def found(setting):
        (finding,) = await examine_store(load_settings({"store": setting})[0].store)
        return finding.result

    assert await found(place.setting) == Result.PASSED and not (tmp_path / "store").exists()
    place.put("loads", b"{")
    assert await found(place.setting) == await found(f"{__file__}/store") == Result.FAILED


def settings_from(folder, text):
    (folder / "gateway.yaml").write_text(text)
    return load_settings(config_file=str(folder / "gateway.yaml"))[0]


def test_a_folder_is_relative_to_the_config_file_and_redis_also_holds_the_rates(tmp_path):
    settings = settings_from(tmp_path, "store: state/a:b")
    assert (settings.store, settings.rates_url) == (tmp_path / "state/a:b", None)
    assert settings_from(tmp_path, "store: REDIS://a:1").rates_url == "redis://a:1"
    both = "store: redis://a:1\nrate_limit_store: redis://b:1"
    assert settings_from(tmp_path, both).rates_url == "redis://b:1"


@pytest.mark.parametrize(
    "value",
    [
        "valkey:6379",
        "valkey://:s3cret@v",
        "redis:/:s3cret@v",
        "redis//v",
        "s3://b",
        "''",
        "[a]",
        1,
        "valkey",
        "valkey.ml.svc.cluster.local",
        "10.0.0.5",
        "${URL}",
        "~/store",
        "redis://:s3cret/@v",
    ],
)
def test_a_mistyped_address_does_not_become_a_folder(tmp_path, value):
    with pytest.raises(SetupError, match=r"store: .*redis://HOST:PORT") as caught:
        settings_from(tmp_path, f"store: {value}")
    assert "s3cret" not in str(caught.value)


def test_a_file_is_no_store(tmp_path):
    with pytest.raises(SetupError, match="is a file; name a folder"):
        check_files(settings_from(tmp_path, "store: gateway.yaml"))
