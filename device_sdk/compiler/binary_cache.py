"""The compiled graphs on disk. A file is a digest of its name and its binary, and then the binary.

It is only a cache: a file that is damaged, or a folder that cannot be written, costs a compilation.
"""

import contextlib
import hashlib
import itertools
import os
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from device_sdk.runtime import options

#: What is kept for each plugin. Those used longest ago go first.
MAX_BYTES, MAX_FILES = 4 << 30, 4096
_DIGEST = 32
_writes = itertools.count()


class Carried(NamedTuple):
    """Binaries that travel with a model, under names that do not depend on the machine."""

    binaries: dict[str, bytes]
    collects: bool  # whether those that are compiled, or read from disk, are added


carried: ContextVar[Carried | None] = ContextVar("carried", default=None)


def _folder(plugin: str) -> Path:
    """Beside the plugins' own folders, none of whose names has a hyphen."""
    return options.cache_dir("compiled-graphs") / plugin


def _digest(name: str, binary: bytes) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(binary)
    return digest.digest()


def read(plugin: str, name: str) -> bytes | None:
    path = _folder(plugin) / name
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            return None
        with path.open("rb") as file:
            digest, binary = file.read(_DIGEST), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return binary if binary and _digest(name, binary) == digest else None


def write(plugin: str, name: str, binary: bytes) -> None:
    folder = _folder(plugin)
    partial = folder / f"{os.urandom(6).hex()}.partial"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:  # no fsync: the digest tells if the machine went down in between
            with partial.open("xb") as file:
                file.writelines((_digest(name, binary), binary))
            partial.replace(folder / name)
        finally:
            partial.unlink(missing_ok=True)
        if next(_writes) % 256 == 0 or len(binary) > MAX_BYTES >> 8:
            _trim(folder)


def _trim(folder: Path) -> None:
    files = sorted(((p.stat(), p) for p in folder.iterdir()), key=lambda x: -x[0].st_mtime_ns)
    totals = itertools.accumulate(facts.st_size for facts, _ in files)
    for position, (total, (_, path)) in enumerate(zip(totals, files, strict=True)):
        if total > MAX_BYTES or position >= MAX_FILES:
            path.unlink(missing_ok=True)
