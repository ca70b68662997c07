import os
import signal
import stat
import struct
import subprocess
import sys

import pytest

from device_sdk import files

ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def old(tmp_path):
    (tmp_path / "a").write_text("old")
    return tmp_path / "a"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o775])
def test_a_replaced_file_keeps_its_mode_and_is_private_until_then(old, mode):
    old.chmod(mode)
    with files.replacing(old) as file:
        file.write(b"new")
        assert os.fstat(file.fileno()).st_mode & 0o077 == 0
    assert (old.read_text(), mode_of(old)) == ("new", mode)


def test_a_new_file_gets_the_usual_mode(old):
    files.write_text(new := old.with_name("b"), "new")
    assert mode_of(new) == mode_of(old)


def test_a_link_stays_a_link(old):
    old.chmod(0o600)
    (link := old.with_name("link")).symlink_to("a")
    files.write_text(link, "new")
    assert (link.is_symlink(), old.read_text(), mode_of(old)) == (True, "new", 0o600)


@pytest.mark.skipif(os.geteuid(), reason="only root can give a file away")
def test_owner_and_group_are_kept_or_the_new_group_gains_nothing(old, monkeypatch):
    os.chown(old, 1234, 5678)
    old.chmod(0o664)
    files.write_text(old, "new")
    assert (old.stat().st_uid, old.stat().st_gid, mode_of(old)) == (1234, 5678, 0o664)

    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "fchown", refuse)
    files.write_text(old, "newer")
    assert (old.stat().st_gid, mode_of(old)) == (os.getegid(), 0o644)


def test_the_files_own_access_list_is_kept_and_not_the_folders(old):
    # The owner, user 1234, the group, the mask and others, as in Linux's posix_acl_xattr.h.
    entries = (1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(old.parent, DEFAULT_ACL, acl)
    except OSError:
        pytest.skip("the file system has no access control lists")
    files.write_text(old, "new")
    assert ACL not in os.listxattr(old)
    os.removexattr(old.parent, DEFAULT_ACL)
    os.setxattr(old, ACL, acl)
    files.write_text(old, "newer")
    assert os.getxattr(old, ACL) == acl


def test_the_next_write_to_a_folder_removes_what_a_killed_one_left(old):
    source = f"""
import os, pathlib
from device_sdk import files
with files.replacing(pathlib.Path({str(old)!r})):
    os.kill(os.getpid(), {signal.SIGKILL})
"""
    subprocess.run([sys.executable, "-c", source], check=False)
    assert len(list(old.parent.iterdir())) == 2
    files.write_text(old.with_name("b"), "new")
    assert {x.name: x.read_text() for x in old.parent.iterdir()} == {"a": "old", "b": "new"}


def test_files_that_may_still_be_written_are_left_alone(old):
    recent, stale = (old.with_name(f".{digit * 12}.partial") for digit in "12")
    for path in (recent, stale):
        path.touch()
    os.utime(stale, (0, 0))
    with files.replacing(old) as file:
        files.write_text(old.with_name("b"), "other")
        file.write(b"new")
    assert (old.read_text(), recent.exists(), stale.exists()) == ("new", True, False)
