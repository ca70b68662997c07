"""Reads and writes a framework's files under the rules that the SDK's own files follow."""

from device_sdk.files import check_outputs, expanded, replacing, write_text
from device_sdk.formats import ZIP_DAMAGE, check_version, open_zip
from device_sdk.runtime.loaded_files import files_of

__all__ = [
    "ZIP_DAMAGE",
    "check_outputs",
    "check_version",
    "expanded",
    "files_of",
    "open_zip",
    "replacing",
    "write_text",
]
