"""Writing files so that a reader never sees half of one, and nothing else is lost or exposed."""

import fcntl
import os
import re
import secrets
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from device_sdk.errors import InvalidArgumentError

#: A file that is being written. Its writer holds a lock on it, which ends when the writer does.
_PARTIAL = re.compile(r"\.[0-9a-f]{12,24}\.partial")
#: Not every network file system shows another machine's locks, so its files must also be this old.
_STALE_SECONDS = 3600
_ACL = "system.posix_acl_access"


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` replaced. An unknown user's stays, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_outputs(
    outputs: Mapping[str, Path | None], sources: Iterable[str | os.PathLike[str]]
) -> None:
    """Refuses outputs that are one file, or are among `sources`, under whatever names.

    The keys name the outputs in the error. `sources` is not read unless an output exists.
    """
    labels: dict[object, str] = {}
    existing = False
    for label, path in outputs.items():
        if path is not None and not _is_stream(path):
            existing |= path.exists()
            first = labels.setdefault(_identity(path) or os.path.realpath(path), label)
            if first != label:
                raise InvalidArgumentError(f"{first} and {label} name the same file")
    for source in sources if existing else ():
        if clash := labels.get(_identity(expanded(source))):
            raise InvalidArgumentError(f"{clash} would overwrite {source}")


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        facts = path.stat()
        return facts.st_dev, facts.st_ino
    return None


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete. A pipe gets its contents then.

    It keeps the old file's permissions, and its owner and group as far as this user may give
    them. Until then only its owner can read it. A symbolic link stays, and its target is replaced.
    """
    if _is_stream(path):
        with path.open("wb") as stream, tempfile.TemporaryFile() as whole:
            yield whole  # in which the writer can seek
            whole.seek(0)
            shutil.copyfileobj(whole, stream)
        return
    path = Path(os.path.realpath(path))
    _remove_abandoned(path.parent)
    partial, file = _locked_partial(path.parent, 0o600 if path.exists() else 0o666)
    try:
        with file:
            yield file
            file.flush()
            with suppress(FileNotFoundError):
                _copy_permissions(path, file.fileno())
            os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _this_machine() -> str:
    """How the names of its partial files begin."""
    return f".{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


def _locked_partial(folder: Path, mode: int) -> tuple[Path, BinaryIO]:
    while True:
        partial = folder / f"{_this_machine()}{secrets.token_hex(8)}.partial"
        file = os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")
        with suppress(OSError):  # where there are no locks, nothing is removed either
            fcntl.flock(file, fcntl.LOCK_EX)
        if partial.exists():  # another writer may have removed it before it was locked
            return partial, file
        file.close()


def _remove_abandoned(folder: Path) -> None:
    """Removes what writers that were killed have left in a folder."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if _PARTIAL.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with suppress(OSError), Path(entry).open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    age = time.time() - entry.stat().st_mtime
                    if entry.name.startswith(_this_machine()) or age > _STALE_SECONDS:
                        Path(entry).unlink()


def _copy_permissions(old: Path, new: int) -> None:
    facts = old.stat()
    for owner, group in ((-1, facts.st_gid), (facts.st_uid, -1)):
        with suppress(OSError):
            os.fchown(new, owner, group)
    with suppress(OSError):
        os.removexattr(new, _ACL)  # which it has if the folder has a default one
    acl = None
    with suppress(OSError):
        acl = os.getxattr(old, _ACL)
    is_alike = os.fstat(new).st_gid == facts.st_gid
    if acl and is_alike:
        try:
            os.setxattr(new, _ACL, acl)
        except OSError:  # the mode's bits for the group are then those of the list's mask
            is_alike = False
    mode = facts.st_mode & 0o777
    if not is_alike:  # the group gets no more than everyone had
        mode &= ~0o070 | mode << 3
    with suppress(PermissionError):  # FAT has one mode for all its files
        os.fchmod(new, mode)
