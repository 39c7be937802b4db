"""Follows the guides to rolling out and to loading on demand, against a real Triton."""

import re
import shutil

import huggingface_hub
import pytest

from tests.docs.reader import Reader
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

DOWNLOAD = r"curl -fL --create-dirs -o (\S+) https://huggingface.co/(\S+)/resolve/main/(\S+)"


@pytest.mark.parametrize("page", ["rollout.md", "loading.md"])
def test_the_guide_works_as_written(page, tmp_path):
    reader = Reader(tmp_path)

    def run(command, shown):
        if download := re.fullmatch(DOWNLOAD, command):
            fetch(reader, *download.groups())
        elif command.startswith("seq ") and "curl" in command:
            send_until_it_ends(reader, command)
        else:
            reader.run(command, shown)

    reader.follow(page, run)


def fetch(reader, path, repository, name):
    """The same file, but through the hub's cache."""
    (reader.folder / path).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(huggingface_hub.hf_hub_download(repository, name), reader.folder / path)


def send_until_it_ends(reader, command):
    """In smaller rounds, so that it stops sooner."""

    def has_ended():
        reader.run(re.sub(r"\d+", "50", command, count=1))
        return re.search(r'minilm\\?" (is done|was rolled)', (reader.folder / "log").read_text())

    wait_for(has_ended, timeout=240)
