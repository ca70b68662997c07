"""Options for a framework's own subcommand of `device-sdk`."""

from device_sdk.cli.common import output_file, plugin_options

__all__ = ["output_file", "plugin_options"]
