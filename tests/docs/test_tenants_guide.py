"""Follows docs/tenants.md from top to bottom, against the demo."""

from tests.docs.reader import Reader


def test_the_guide_works_as_written(tmp_path):
    Reader(tmp_path).follow("tenants.md")
