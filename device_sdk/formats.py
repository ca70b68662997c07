"""What the readers of stored files share: the rule for versions, and zip archives."""

import os
import zipfile
import zlib
from typing import BinaryIO

from device_sdk.errors import InvalidArgumentError

#: What zipfile raises for a damaged archive.
ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError)


def check_version(found: object, newest: int) -> None:
    """A reader calls this first, since all else in a later version may mean something new."""
    if type(found) is not int or not 0 < found < 2**31:
        hint = ", without quotes" * isinstance(found, str)
        raise InvalidArgumentError(f"its version must be a whole number, such as {newest}{hint}")
    if found > newest:
        raise InvalidArgumentError(
            f"its format has version {found}, and this SDK reads {newest}: upgrade device-sdk"
        )


def open_zip(file: BinaryIO) -> zipfile.ZipFile:
    """An archive whose members are stored or deflated, and fit in the file."""
    archive, size = zipfile.ZipFile(file), os.fstat(file.fileno()).st_size
    for member in archive.infolist():
        # With the other methods, zipfile expands without limit, however little is asked for.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile(f"{member.filename!r:.80} is neither stored nor deflated")
        if not 0 <= member.header_offset <= size - member.compress_size:
            raise zipfile.BadZipFile(f"{member.filename!r:.80} lies outside the archive")
    return archive
