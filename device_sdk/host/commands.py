"""Options for a framework's own subcommand of `device-sdk`."""

from device_sdk.cli.common import model_inputs, output_file, plugin_options

__all__ = ["model_inputs", "output_file", "plugin_options"]
