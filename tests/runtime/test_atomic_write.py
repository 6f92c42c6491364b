import os
import subprocess
import sys

import pytest

from quickwood.runtime.files import atomic_write


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["model"])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no POSIX modes")
def test_links_and_permissions_are_kept(tmp_path):
    path, link = tmp_path / "model", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    with atomic_write(link) as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
    assert link.is_symlink()


def test_an_error_names_the_path_that_was_given(tmp_path):
    with pytest.raises(FileNotFoundError, match="model"), atomic_write(tmp_path / "no" / "model"):
        pass


def test_the_next_write_clears_what_a_killed_one_left_but_spares_a_running_one(tmp_path):
    killed = (
        "import os, sys; from quickwood.runtime.files import atomic_write\n"
        "with atomic_write(sys.argv[1]): os._exit(0)"
    )
    with atomic_write(tmp_path / "running") as running:
        subprocess.run([sys.executable, "-c", killed, tmp_path / "killed"], check=True)
        assert len(os.listdir(tmp_path)) == 2
        with atomic_write(tmp_path / "next"):
            pass
        running.write(b"whole")
    assert sorted(os.listdir(tmp_path)) == ["next", "running"]
    assert (tmp_path / "running").read_bytes() == b"whole"
