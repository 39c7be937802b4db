"""Each spelling of a number, from each source. tests/safety has some of them on a live gateway."""

import functools
import json

import pytest

from gateway.config.explain import walk_settings
from gateway.errors import SetupError

SIZE, TIME, COUNT = "limits.max_body_bytes", "shutdown.timeout_ms", "limits.max_parts"
SHARE = "tenants.default.share"
NO_NUMBERS = ["1,000", "1 000 000", "1:30", "1e", "e3", "1.2.3", "--1", "inf", ".inf", ".nan"]
NO_NUMBERS += ["nan", "1e999999999", "1e-999999999", "1e" + "9" * 30, "9" * 5000, "true", "-1"]


@pytest.fixture(params=["bare", "quoted", "variable", "json"])
def read(request, load):
    def read(name, text):
        *sections, key = keys = name.split(".")
        tree = json.dumps(text)
        if request.param == "bare" or (request.param == "json" and is_json(text)):
            tree = text
        if request.param == "variable":
            found, _ = load(**{"__".join(keys).upper(): text})
        elif request.param == "json":
            for each in reversed(keys[1:]):
                tree = f'{{"{each}": {tree}}}'
            found, _ = load(**{keys[0].upper(): tree})
        else:
            heads = [f"{' ' * depth}{each}:\n" for depth, each in enumerate(sections)]
            found, _ = load(f"{''.join(heads)}{' ' * len(sections)}{key}: {tree}")
        for each in keys:
            found = found[each] if isinstance(found, dict) else getattr(found, each)
        return found

    return read


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("name", [SIZE, TIME, COUNT, SHARE])
def test_any_number(read, name):
    spellings = {"6e+04": 60_000, "1e3": 1000, "1.28E2": 128, "010": 10, "089": 89, "+5": 5}
    spellings |= {"1_000": 1000, "0x1B": 27, "0b11": 3, "4.0": 4, "4.": 4, "2500e-2": 25}
    assert {text: read(name, text) for text in spellings} == spellings
    for text in NO_NUMBERS:
        with pytest.raises(SetupError, match=f"bad setting {name}"):
            read(name, text)


def test_sizes(read):
    sizes = {"2e+06": 2_000_000, "1.048576e+06": 2**20, "9007199254740993.0": 2**53 + 1}
    sizes |= {"128Mi": 2**27, "1Gi": 2**30, "512Ki": 2**19, "64MiB": 2**26, "1.5GiB": 3 * 2**29}
    sizes |= {"128M": 128 * 10**6, "64 MB": 64 * 10**6, "64\xa0mb": 64 * 10**6, ".5k": 500}
    sizes |= {"8.2MB": 8_200_000, "1e3KB": 10**6, "100B": 100, "8Kibit": 1024, "2EB": 2 * 10**18}
    assert {text: read(SIZE, text) for text in sizes} == sizes
    for text in ["64MiB extra", "10MB5", "1,5GiB", "64 M B", "1GiB 512MiB", "MiB", "5iB", "0"]:
        with pytest.raises(SetupError, match=f"bad setting {SIZE}"):
            read(SIZE, text)
    with pytest.raises(SetupError, match="no whole number of bytes; write 103"):
        read(SIZE, "102.4")
    assert read(SIZE, "0.1KiB") == 102


@pytest.mark.parametrize("name", [SIZE, TIME, COUNT])
def test_a_fraction_is_refused(read, name):
    for text in ["1.5", "15e-1", "1.00000000000000000001"]:
        with pytest.raises(SetupError, match=r"whole|fraction"):
            read(name, text)


def test_a_time_has_no_unit(read):
    with pytest.raises(SetupError, match="milliseconds with no unit, such as 30000 for 30 s"):
        read(TIME, "30s")


def test_every_setting_that_is_a_number_takes_an_exponent(load):
    names = [
        name.replace("NAME", "default")
        for name, default in walk_settings()
        if type(default) in (int, float) or name.endswith(("_ms", "port", "_second", "_models"))
    ]
    names = [name for name in names if name not in ("shm.file_mode", "health.required_models")]
    assert len(names) > 30
    rollout = {"from": {"model": "a"}, "to": {"model": "b"}}
    for name in names:
        *sections, key = name.split(".")
        tree = {"store": "s", "capture": {"dir": "c"}, "rollouts": {"default": rollout.copy()}}
        functools.reduce(lambda inner, each: inner.setdefault(each, {}), sections, tree)[key] = "N"
        text = json.dumps(tree).replace('"N"', "%s")
        least = 7 if sections == ["capture"] else 0
        assert load(text % f"1e{least}") == load(text % 10**least), name


def test_flags(load):
    settings, _ = load(flags={"port": "9e+03", "workers": "2.0"})
    assert (settings.port, settings.workers) == (9000, 2)


@pytest.mark.parametrize("text", ["0660", "'0660'", "0o660", "432"])  # Helm writes the last
def test_a_files_mode_is_octal(load, text):
    assert load(f"shm: {{file_mode: {text}}}")[0].shm.file_mode == 0o660


def test_an_aliases_target(load):
    text = "[{model: 2024_01, version: 2.0240101e+07, weight: 1e1}, {model: 007, version: 010, "
    targets = load(f"aliases: {{a: {text} weight: 9e1%}}]}}")[0].aliases["a"]
    assert [tuple(dict(each).values()) for each in targets] == [
        ("2024_01", "20240101", 10),
        ("007", "10", 90),
    ]
    for version in ["1.5", "1:30", "1e999999999", "-1", "true"]:
        with pytest.raises(SetupError, match="the number of its folder"):
            load(f"aliases:\n a:\n  model: m\n  version: {version}")
