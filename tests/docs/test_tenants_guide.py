"""Follows docs/tenants.md from top to bottom, against the demo."""

import pytest

from tests.docs.reader import Reader

pytestmark = pytest.mark.slow


def test_the_guide_works_as_written(tmp_path):
    Reader(tmp_path).follow("tenants.md")
