"""Entries on disk, which processes share."""

import hashlib
import logging
import os
import tempfile
from pathlib import Path

from device_sdk.plugin import Host

_MAX_ENTRY = 256 << 20  # bytes


class Cache:
    """An entry starts with a digest of its key and contents, so that damage reads as absence.

    That matters: drivers trust a program binary, and crash on a damaged one.
    """

    def __init__(self, folder: Path, identity: str, host: Host) -> None:
        self._folder = folder
        self._identity = identity
        self._host = host
        self._has_complained = False

    def read(self, kind: str, key: str) -> bytes | None:
        path = self._path(kind, key)
        try:
            if not path.is_file() or path.stat().st_size > _MAX_ENTRY:
                return None
            entry = path.read_bytes()
        except OSError:
            return None
        contents = entry[hashlib.sha256().digest_size :]
        return contents if entry == _seal(path, contents) else None

    def write(self, kind: str, key: str, contents: bytes) -> None:
        """A folder that cannot be written costs time, and is no error."""
        path = self._path(kind, key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(_seal(path, contents))
                Path(name).replace(path)
            finally:
                Path(name).unlink(missing_ok=True)
        except OSError as error:
            if not self._has_complained:
                self._has_complained = True
                advice = "Set DEVICE_SDK_CACHE_DIR to keep built programs."
                self._host.log(logging.INFO, f"cannot write to the cache: {error}. {advice}")

    def _path(self, kind: str, key: str) -> Path:
        return self._folder / kind / hashlib.sha256(f"{self._identity}\0{key}".encode()).hexdigest()


def _seal(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest() + contents
