"""Reads and writes a framework's files under the rules that the SDK's own files follow."""

from device_sdk.files import check_outputs as check_outputs
from device_sdk.files import expanded as expanded
from device_sdk.files import replacing as replacing
from device_sdk.files import write_text as write_text
from device_sdk.formats import ZIP_DAMAGE as ZIP_DAMAGE
from device_sdk.formats import check_version as check_version
from device_sdk.formats import open_zip as open_zip
from device_sdk.runtime.loaded_files import files_of as files_of
