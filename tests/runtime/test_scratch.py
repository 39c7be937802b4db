import os
import tempfile

from gateway.runtime.scratch import Scratch


def test_no_other_user_can_enter_whatever_the_umask(tmp_path, monkeypatch):
    """Triton runs the programs that are in it."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    umask = os.umask(0)
    try:
        scratch = Scratch(lambda folder: (folder / "stub").touch())
    finally:
        os.umask(umask)
    (top,) = tmp_path.iterdir()
    is_inside = top in scratch.folder.parents
    scratch.close()
    assert is_inside and top.stat().st_mode & 0o777 == 0o700
