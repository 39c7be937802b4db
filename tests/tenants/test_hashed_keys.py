"""Lines that hold a key's hash, and the command that writes them."""

import argparse
import hashlib
import os
import resource
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.config.settings import Settings
from gateway.errors import SetupError, Unauthorized
from gateway.tenants.keys import ApiKeys
from gateway.tenants.keys_command import keys_flags, run_keys
from gateway.tenants.keys_file import check_keys_files, read_keys_file
from tests.support.servers import COMMAND

HEX = hashlib.sha256(b"secret").hexdigest()
NEW_YEAR = 1_893_456_000  # 2030, in UTC


@pytest.fixture
def file(tmp_path):
    return tmp_path / "team.keys"


def settings_of(file):
    return Settings(auth={"api_keys_file": file})


def admits(file, key, now=None):
    settings, keys = settings_of(file), ApiKeys(lambda: now or time.time())
    keys.follow(settings, {each: read_keys_file(*each) for each in settings.keys_files}, {})
    try:
        return bool(keys.check(settings, f"Bearer {key}".encode()))
    except Unauthorized:
        return False


@pytest.fixture
def new_key(file, capfd):
    def new_key(*flags):
        assert run_keys(keys_flags().parse_args(["new", "--file", str(file), *flags]), []) == 0
        (key,) = capfd.readouterr().out.splitlines()
        return key

    return new_key


@pytest.mark.parametrize(
    "line", [f"sha256:{HEX}", f"\ufeff SHA256:{HEX.upper()} # Ada\r\n", f"sha256: {HEX}"]
)
def test_a_hash_admits_its_key_and_not_itself(file, line):
    file.write_text(line)
    assert admits(file, "secret")
    assert not any(admits(file, key) for key in (line.strip(), f"sha256:{HEX}", HEX))


@pytest.mark.parametrize(
    "date", ["2030-01-01", "2030-01-01T00:00:00Z", "2030-01-01t00:00", "2030-01-01T02:00+02:00"]
)
def test_a_key_expires_with_no_change_of_its_file(file, date):
    file.write_text(f"sha256:{HEX}\tExpires={date} # for now\n")
    assert admits(file, "secret", NEW_YEAR - 1) and not admits(file, "secret", NEW_YEAR)


def test_of_two_lines_for_one_key_the_later_date_holds(file):
    lines = [f"sha256:{HEX} expires={year}-01-01" for year in (2020, 2031, 2021)]
    file.write_text("\n".join(lines))
    assert admits(file, "secret", NEW_YEAR)
    file.write_text(lines[0])
    assert "has expired" in check_keys_files(settings_of(file))[0]


@pytest.mark.parametrize(
    "line",
    [
        *(f"sha256:{HEX[:-1]}", f"sha256:{HEX}0", "sha256:", f'"sha256:{HEX}"', f"sha256:{HEX}#a"),
        *(f"sha256:{HEX} {rest}" for rest in ("expire=2030-01-01", "2030-01-01", "expires=")),
        *(f"sha256:{HEX} expires={d}" for d in ("30d", "01/02/2030", "2030-02-30", "20300101")),
        f"sha256:{hashlib.sha256().hexdigest()}",
        "secret expires=2030-01-01",
    ],
)
def test_a_bad_line_stops_the_start_and_later_costs_only_its_own_key(file, line):
    file.write_text(f"other\n{line}\n")
    with pytest.raises(SetupError, match=r"team\.keys, line 2: ") as caught:
        check_keys_files(settings_of(file))
    assert HEX[:20] not in str(caught.value) and "secret" not in str(caught.value).split(": ")[1]
    assert admits(file, "other") and not any(admits(file, key) for key in ("secret", line, ""))


def test_a_new_file_is_private_and_holds_no_key(file, new_key):
    key = new_key("--expires", "30d")
    assert file.stat().st_mode & 0o777 == 0o600 and key not in file.read_text()
    days = [admits(file, key, time.time() + day * 86_400) for day in (0, 29.9, 30.1)]
    assert days == [True, True, False]
    assert admits(file, new_key(), 2**40)


@pytest.mark.parametrize(
    "old", [b"old", b"old\n# a note", b"\xef\xbb\xbfold\r\n", b"a\r\nold", b"old\r"]
)
def test_an_old_file_keeps_its_keys_its_mode_and_its_link(file, new_key, tmp_path, old):
    (real := tmp_path / "real").write_bytes(old)
    real.chmod(0o640)
    file.symlink_to(real)
    assert admits(file, new_key()) and admits(file, "old")
    assert file.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert real.read_bytes().endswith(b"\r\n") == (b"\r\n" in old)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_file_that_the_gateway_cannot_read_is_left_alone(file, new_key, encoding):
    file.write_bytes(old := ("old # é" if encoding == "cp1252" else "old").encode(encoding))
    with pytest.raises(SetupError, match="not UTF-8"):
        new_key()
    assert file.read_bytes() == old


@pytest.mark.parametrize("when", ["30", "0d", "-1d", "3M", "2020-01-01", "999999999w", "soon"])
def test_a_bad_expiry_makes_no_key(file, new_key, when, capfd):
    with pytest.raises(SystemExit):
        new_key(f"--expires={when}")
    assert "give a" in capfd.readouterr().err and not file.exists()


def test_runs_at_the_same_time_all_count(file):
    file.write_text("old")
    options = argparse.Namespace(file=file, expires=None)
    with ThreadPoolExecutor(8) as threads:
        assert not any(threads.map(lambda _: run_keys(options, []), range(40)))
    found = read_keys_file("", "", file)
    assert len(found.lines) == len(file.read_text().splitlines()) == 41 and not found.errors


def test_the_command_prints_no_key_that_it_could_not_add(file):
    def run(path, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        done = subprocess.run([*COMMAND, "keys", "new", "--file", path], **options)
        assert done.returncode == 1 and not done.stdout and "Traceback" not in done.stderr
        return done.stderr

    assert "a folder that exists" in run(file / "missing")
    file.write_text("old\n")
    limit = resource.RLIMIT_FSIZE, (20, 20)
    only_this_file = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    assert "too large" in run(
        file, env=only_this_file, preexec_fn=lambda: resource.setrlimit(*limit)
    )
    with file.open("a") as same:
        assert "not where the key is printed" in run(file, stdout=same)
    assert file.read_text() == "old\n"
    with open("/dev/full", "w") as full:
        assert "cannot print the key" in run(file, stdout=full)
