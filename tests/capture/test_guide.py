"""Follows docs/replay.md from top to bottom, against a real Triton."""

import pytest

from tests.capture.rig import ids
from tests.docs.reader import Reader
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow


def test_the_guide_works_as_written(tmp_path):
    reader, sent = Reader(tmp_path), 0

    def run(command, shown):
        nonlocal sent
        reader.run(command, shown)
        sent += command.startswith("curl")
        wait_for(lambda: len(ids(tmp_path / "capture")) == sent)

    reader.follow("replay.md", run)
    assert sent
