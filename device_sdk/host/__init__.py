"""The one door through which a framework reaches every plugin. It is provisional: see docs/host.md.

This module has devices, arrays and errors. Each submodule serves one further need of a framework.
"""

from device_sdk._native import Array as Array
from device_sdk._native import Layout as Layout
from device_sdk.dtypes import DType as DType
from device_sdk.dtypes import HostArray as HostArray
from device_sdk.dtypes import Shape as Shape
from device_sdk.errors import CaptureError as CaptureError
from device_sdk.errors import DeviceError as DeviceError
from device_sdk.errors import DTypeError as DTypeError
from device_sdk.errors import Error as Error
from device_sdk.errors import FallbackWarning as FallbackWarning
from device_sdk.errors import InvalidArgumentError as InvalidArgumentError
from device_sdk.errors import OutOfMemoryError as OutOfMemoryError
from device_sdk.errors import OutOfRangeError as OutOfRangeError
from device_sdk.errors import PluginLoadError as PluginLoadError
from device_sdk.errors import ScalarOverflowError as ScalarOverflowError
from device_sdk.errors import UnsupportedError as UnsupportedError
from device_sdk.runtime.device import Device as Device
from device_sdk.runtime.device import Event as Event
from device_sdk.runtime.device import Stream as Stream
from device_sdk.runtime.discovery import get_device as get_device
from device_sdk.runtime.fallback import fallback as fallback
