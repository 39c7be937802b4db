"""Follows docs/score.md from top to bottom, against a real Triton."""

import pytest

from gateway.health.samples import FILES
from tests.docs.reader import Reader

pytestmark = pytest.mark.slow


def test_the_guide_works_as_written(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.jpg").write_bytes(FILES["jpeg"])
    Reader(tmp_path).follow("score.md")
